"""SFAT (Zhu et al., 2023): extra weight for the client with the lowest weighted loss."""

import math
from collections.abc import Iterable

from muskox.config.settings import Settings
from muskox.core import Tensors, Update
from muskox.server.fedavg import RunningMean


def combine(last: Tensors, updates: Iterable[Update], settings: Settings) -> Tensors:
    mean, lowest, best = RunningMean(), math.inf, None
    for update in updates:
        mean.add(update.weights, update.examples)
        if (loss := update.examples * update.stats["loss"].item()) < lowest:
            lowest, best = loss, update
    if best is not None and settings.server.emphasis > 1:
        mean.add(best.weights, (settings.server.emphasis - 1) * best.examples)
    return mean.finish()
