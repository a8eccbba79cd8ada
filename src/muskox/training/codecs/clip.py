"""`server.clip`: no client moves the model much further than the median client did a round ago.

Each client cuts its change down to that bound, so a sum that is longer holds one that was not.
Each also marks the length of its own in a histogram, whose sum gives the next bound.
"""

import math
import statistics
import sys
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from muskox.methods import schedules
from muskox.state import BOUND, State, Tensors, list_learnt
from muskox.training.codecs.change import Change, VoidError
from muskox.training.job import Job

LENGTHS = "lengths"  # among `Change.sums`
_BINS, _PER_OCTAVE = 384, 8
_HEAVIEST = 2  # times the median client's images
_LOOSER = 4.0  # for BatchNorm's statistics, which jump, and for a median of under three clients
_IDLE_LOSS = 1e-3  # under its prior, a client of one class has none, and does not move
_FIRST_ROUND = 8.0  # nothing is cut yet, and an honest client with many images moves further


def limit_examples(job: Job, sizes: Collection[int]) -> int:
    """The most images that a client is weighed by, whatever number it claims."""
    return _HEAVIEST * statistics.median_high(sizes) if job.is_clipped else sys.maxsize


def find_unit(job: Job, state: State) -> float:
    """Lengths are in learning rates, so that a bound follows the schedule."""
    is_gradient = job.settings.training.optimizer == "muon"
    return 1.0 if is_gradient else schedules.learning_rate(job.settings, state.round + 1)


class Clip:
    def __init__(self, job: Job, state: State, start: Tensors) -> None:
        settings, learnt = job.settings, list_learnt(start)
        others = [k for k, v in start.items() if v.is_floating_point() and k not in learnt]
        self._groups, self._units = (learnt, others), torch.tensor([find_unit(job, state), 1.0])
        self._factors = float(settings.server.clip) * torch.tensor([1.0, _LOOSER])
        # Nobody can see whether a masked change was cut.
        self._uncut = job.hostile if settings.privacy.masks else frozenset()
        self._bound = state.pooled[BOUND].cpu() if BOUND in state.pooled else None
        self.longest = None if self._bound is None else float(self._bound[0] * self._units[0])
        self.learnt: Tensors = {}  # for `State.pooled`, once a sum is decoded
        self.excess: dict[int, float] = {}  # each client's length, over the bound

    def encode(self, change: Change) -> Change:
        lengths, end = self._measure(change), dict(change.end)
        bins = (lengths.log2() * _PER_OCTAVE + _BINS / 2).nan_to_num(_BINS).clamp(0, _BINS - 1)
        bins *= not 0 <= change.stats.get("loss", 1) < _IDLE_LOSS
        marks = torch.nn.functional.one_hot(bins.long(), _BINS).float()
        if self._bound is not None and change.client not in self._uncut:
            excess = (lengths / self._bound).tolist()
            self.excess[change.client] = max(excess)
            for names, times in zip(self._groups, excess, strict=True):
                for name in names if times > 1 else ():
                    end[name] = change.start[name] + _subtract(change, name).div_(times)
        return replace(change, end=end, sums=change.sums | {LENGTHS: marks})

    def decode(self, total: Change) -> Change:
        counts = total.sums[LENGTHS].cpu()
        if (counts < 0).any() or (counts.sum(1) != total.clients).any():
            raise VoidError("its sum is absurd, so a client sent what no training gives")
        # Idle clients have no say, if that leaves any. Of two, the lower is an honest one's.
        idle = counts[:, :1]
        is_left_out = (idle > 0) & (idle < total.clients)
        middle = torch.where(is_left_out, total.clients + idle - 1, total.clients) / 2
        median = (counts.cumsum(1) <= middle).sum(1)
        bound = self._factors * 2 ** ((median + 1 - _BINS / 2) / _PER_OCTAVE)
        bound *= _LOOSER if total.clients < 3 else 1
        if self._bound is not None:  # one that moves alone may be hostile, so it has no say
            is_alone = (is_left_out & (idle == total.clients - 1))[:, 0]
            bound = self._bound.where(is_alone, bound)
        self.learnt = {BOUND: bound}
        allowed = _FIRST_ROUND * bound if self._bound is None else self._bound
        rounding = total.rounding + 1e-6 * math.sqrt(sum(map(Tensor.numel, total.end.values())))
        allowed = allowed + rounding / self._units
        if not (excess := float((self._measure(total) / allowed).max())) <= 1.001:
            raise VoidError(
                f"the mean change is {excess:.3g} times as long as the bound, so a client sent one "
                "far longer than the others'"
            )
        return total

    def _measure(self, change: Change) -> Tensor:
        """Summed in float64, so that neither layout nor threads change the float32 result."""
        norms = (
            [torch.linalg.vector_norm(_subtract(change, k), dtype=torch.float64) for k in names]
            for names in self._groups
        )
        lengths = [float(torch.stack(each).norm()) if each else 0.0 for each in norms]
        return torch.tensor(lengths) / self._units


def _subtract(change: Change, name: str) -> Tensor:
    """A model may hold a constant mask of infinities."""
    start = change.start[name]
    return (change.end[name].to(start.device) - start).nan_to_num_()
