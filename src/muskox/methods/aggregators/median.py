"""The coordinate-wise median (Yin et al., 2018). It holds every update, and ignores counts."""

from collections.abc import Iterable

from muskox.methods.aggregators._robust import median
from muskox.plugins import Server, ServerRule, Tensors, Update


class Median(ServerRule):
    def combine(self, updates: Iterable[Update], server: Server) -> Tensors:
        clients = [update.weights for update in updates]
        return {name: median([each[name] for each in clients]) for name in server.weights}
