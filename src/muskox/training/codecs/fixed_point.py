"""A term as whole numbers, which masks can hide exactly. Their sums wrap around.

Parameters travel as 32-bit changes from the global weights, so masking costs no more bytes. What
can be large, as BatchNorm's variances and counts are, takes 64 bits.
"""

import torch
from torch import Tensor

from muskox.core import Tensors, prefixed, under
from muskox.training.codecs.sums import Term
from muskox.training.job import Job

Words = tuple[Tensor, Tensor]  # int32 and int64
_UNIT = 2.0**24
MOST_CHANGE = 31.0  # of a parameter in one round. With MOST_SHARES, the sum stays inside 32 bits
MOST_SHARES = 4.0  # times the planned total
_MOST_WIDE = 2.0**32  # which leaves 64 bits room for the most sites


class TooLargeError(Exception):
    """Nobody else can see that an update is absurd, so its own site must."""


class Codec:
    def __init__(self, job: Job, start: Tensors, planned_shares: float) -> None:
        """`start` holds the global weights, and `planned_shares` the terms' scales in all."""
        parameters = dict(job.model.named_parameters(remove_duplicate=False))
        self._start, self._planned = dict(sorted(job.sent(start).items())), planned_shares
        self._narrow = {name: value for name, value in self._start.items() if name in parameters}

    def encode(self, term: Term) -> Words:
        narrow = torch.empty(sum(v.numel() for v in self._narrow.values()), dtype=torch.int32)
        wide, share, at = dict(term.extras), term.scale / self._planned, 0
        for name, start in self._start.items():
            new = term.weights[name].to(start.device)
            if name not in self._narrow:
                # A constant mask may hold infinities.
                change = torch.where(new == start, 0, new.double() - start.double())
                wide |= prefixed("weights", {name: change * term.scale})
                continue
            change = (new - start).flatten()
            if not (change.abs().max() <= MOST_CHANGE and 0 <= share <= MOST_SHARES):
                raise TooLargeError
            narrow[at : (at := at + len(change))] = change.mul_(share * _UNIT).round_()
        values = torch.cat([wide[name].double().flatten().cpu() for name in sorted(wide)])
        if not values.abs().max() <= _MOST_WIDE:
            raise TooLargeError
        return narrow, (values * _UNIT).round().long()

    def blank(self, like: Term) -> Words:
        """Zeros, as many as such a term has."""
        narrow, every = (
            sum(v.numel() for v in each.values()) for each in (self._narrow, self._start)
        )
        wide = every - narrow + sum(value.numel() for value in like.extras.values())
        return torch.zeros(narrow, dtype=torch.int32), torch.zeros(wide, dtype=torch.int64)

    def decode(self, words: Words, like: Term) -> Term:
        """The sum of the terms. `like` has the names and shapes of their extras."""
        others = {k: v for k, v in self._start.items() if k not in self._narrow}
        wide = _unpacked(
            words[1], dict(sorted((like.extras | prefixed("weights", others)).items()))
        )
        extras = {name: wide[name].to(value.dtype) for name, value in like.extras.items()}
        changes = {k: v.mul_(self._planned) for k, v in _unpacked(words[0], self._narrow).items()}
        shares, changes = float(extras["counts"][0]), changes | under("weights", wide)
        if not 0 < shares <= MOST_SHARES * self._planned:
            raise TooLargeError
        weights = {k: changes[k].add_(v.cpu(), alpha=shares) for k, v in self._start.items()}
        return Term(1.0, weights, extras)


def _unpacked(words: Tensor, like: Tensors) -> Tensors:
    parts = zip(like.items(), words.split([value.numel() for value in like.values()]), strict=True)
    return {name: part.double().div_(_UNIT).view(value.shape) for (name, value), part in parts}
