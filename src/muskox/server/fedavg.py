"""FedAvg (McMahan et al., 2017), one update at a time."""

from collections.abc import Iterable

import torch

from muskox.config.settings import Settings
from muskox.core import Tensors, Update


class RunningMean:
    def __init__(self) -> None:
        self._sums: Tensors = {}
        self.total = 0.0

    def add(self, weights: Tensors, share: float) -> None:
        # A product of two float32 is exact in float64, so vector width cannot change the sum.
        share = torch.tensor(share, dtype=torch.float32).item()
        for name, weight in weights.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(weight, dtype=torch.float64)
            self._sums[name].add_(weight, alpha=share)
        self.total += share

    def finish(self) -> Tensors:
        return {name: total.div_(self.total) for name, total in self._sums.items()}


def combine(last: Tensors, updates: Iterable[Update], settings: Settings) -> Tensors:
    mean = RunningMean()
    for update in updates:
        mean.add(update.weights, update.examples)
    return mean.finish()


def changes(last: Tensors, new: Tensors) -> Tensors:
    """How far each learnt weight moved. A variance that went further could turn negative."""
    return {
        name: (new[name] - old).nan_to_num_()
        for name, old in last.items()
        if old.is_floating_point() and not name.endswith(("running_mean", "running_var"))
    }
