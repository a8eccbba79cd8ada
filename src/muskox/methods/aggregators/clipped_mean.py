"""Norm clipping (Sun et al., 2019): no client moves the weights further than a bound."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from muskox.methods.aggregators._robust import change, median
from muskox.plugins import Server, ServerRule, Tensors, Update


@dataclass(frozen=True)
class ClippedMean(ServerRule):
    """With no `bound`, it is the median of the round's norms. Example counts are ignored."""

    bound: Annotated[float, Field(gt=0)] | None = None

    label = "norm clipping"

    def combine(self, updates: Iterable[Update], server: Server) -> Tensors:
        clients = [update.weights for update in updates]
        norms = [
            math.hypot(*(change(each, server, name).norm().item() for name in server.learnt))
            for each in clients
        ]
        bound = statistics.median_low(norms) if self.bound is None else self.bound
        shares = [(bound / norm if norm > bound else 1) / len(clients) for norm in norms]
        combined = {}
        for name, last in server.weights.items():
            if name in server.learnt:
                moves = (s * change(c, server, name) for c, s in zip(clients, shares, strict=True))
                combined[name] = last + sum(moves)
            else:
                combined[name] = median([each[name] for each in clients])
        return combined
