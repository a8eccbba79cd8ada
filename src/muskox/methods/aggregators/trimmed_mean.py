"""The coordinate-wise trimmed mean (Yin et al., 2018), for sites that misbehave.

It holds every update, and ignores example counts, which a site could make up.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from muskox.methods.aggregators._robust import middle_mean
from muskox.plugins import Server, ServerRule, Tensors, Update


@dataclass(frozen=True)
class TrimmedMean(ServerRule):
    trim: Annotated[float, Field(gt=0, le=0.5)] = 0.2

    label = "trimmed mean"

    def combine(self, updates: Iterable[Update], server: Server) -> Tensors:
        clients = [update.weights for update in updates]
        cut = count_trimmed(len(clients), self.trim)
        return {name: middle_mean([each[name] for each in clients], cut) for name in server.weights}


def count_trimmed(clients: int, share: float) -> int:
    """Values dropped from each end: at least one, as long as one is left."""
    return min(max(1, int(clients * share + 1e-9)), (clients - 1) // 2)
