"""Turns a change into whole numbers, which masks can hide exactly. Their sums wrap around.

Parameters that are not compressed take 32 bits ("narrow"), and so do the strong directions of those
that are, if a bound holds them. What can be large, as BatchNorm's variances and counts are, takes
64 or more ("wide").
"""

from dataclasses import replace

import torch
from torch import Tensor

from muskox.privacy.secure_aggregation import ROWS
from muskox.state import Tensors, join_groups, strip_prefix
from muskox.training.codecs.change import ABSURD, OBJECTIVE, Change, Scales, VoidError
from muskox.training.codecs.compress import PACKED, STRONG
from muskox.training.job import Job

_UNIT = 2.0**24
_MAX_CHANGE = 31.0  # of a parameter in one round. With _MAX_SHARES, the sum stays inside 32 bits
_MAX_SHARES = 4.0  # times the planned total
_MAX_WIDE = 2.0**30  # which leaves 64 bits room for the most sites
_FEW = 4096  # values. A tensor of no more may hold counts, and gets a second word for each


class OutOfRangeError(Exception):
    """A change is too large to encode."""


class FixedPoint:
    """It decodes a sum in the shapes of the last change that it encoded."""

    def __init__(self, job: Job, scales: Scales, longest: float | None) -> None:
        """No change to the parameters is longer than `longest`."""
        self._strong_unit = longest and _UNIT * min(1, _MAX_CHANGE / 2 / longest)
        self._parameters = dict(job.model.named_parameters(remove_duplicate=False)).keys()
        self._by_class = [f"{OBJECTIVE}/{name}" for name in job.methods.objective.by_class]
        self._scales = scales

    def encode(self, change: Change) -> Change:
        share, self._sums, buffers = change.share / self._scales.shares, dict(change.sums), {}
        self._narrow = {
            k: change.end[k].numel() for k in sorted(change.end.keys() & self._parameters)
        }
        words = {"narrow": torch.empty(sum(self._narrow.values()), dtype=torch.int32)}
        for name, part in self._split(words["narrow"]).items():
            moved = (change.end[name].cpu() - change.start[name].cpu()).flatten()
            if not (moved.abs().max() <= _MAX_CHANGE and 0 <= share <= _MAX_SHARES):
                raise OutOfRangeError
            part.copy_(moved.mul_(share * _UNIT).round_())
        if self._strong_unit and STRONG in self._sums:
            strong = self._sums.pop(STRONG).double() * self._strong_unit
            if not (strong.abs() <= _MAX_CHANGE * share * _UNIT).all():
                raise OutOfRangeError
            words[STRONG] = strong.round().int()
        for name in change.end.keys() - self._parameters:
            start, end = change.start[name].cpu().double(), change.end[name].cpu().double()
            buffers[name] = torch.where(end == start, 0, end - start) * share  # it may be infinite
        stats = {
            name: change.stats.get(name, torch.zeros(())).double() * change.examples
            for name in self._scales.stats
        }
        if PACKED in self._sums:
            words[PACKED] = self._sums.pop(PACKED)
        if rows := [self._sums[k].reshape(len(self._sums[k]), -1) for k in self._by_class]:
            words[ROWS] = _round(torch.cat(rows, 1))
        self._wide = {k: v for k, v in self._sums.items() if k not in self._by_class}
        self._wide["counts"] = torch.tensor([change.share, change.examples], dtype=torch.float64)
        self._wide |= join_groups({"stats": stats, "weights": buffers})
        return replace(change, end={}, stats={}, sums=words | {"wide": to_words(self._wide)})

    def decode(self, total: Change) -> Change:
        wide = from_words(total.sums["wide"], self._wide)
        shares, examples = wide["counts"].tolist()
        if not 0 < shares <= _MAX_SHARES * self._scales.shares or examples != total.examples:
            raise VoidError(ABSURD)
        if widths := [self._sums[name][0].numel() for name in self._by_class]:
            rows = (total.sums[ROWS].double() / _UNIT).split(widths, 1)
            wide |= zip(self._by_class, rows, strict=True)
        end = {k: v.double().div_(_UNIT) for k, v in self._split(total.sums["narrow"]).items()}
        for name, moved in (end | strip_prefix("weights", wide)).items():
            start = total.start[name].cpu()
            end[name] = moved.view(start.shape).mul_(self._scales.shares / shares).add_(start)
            if name.endswith("running_var") and (end[name] < -1e-3).any():
                raise VoidError(ABSURD)
        stats = {name: value / examples for name, value in strip_prefix("stats", wide).items()}
        sums = {k: wide[k].reshape(each.shape).to(each.dtype) for k, each in self._sums.items()}
        if self._strong_unit and STRONG in total.sums:
            sums[STRONG] = (total.sums[STRONG].double() / self._strong_unit).float()
        return replace(total, end=end, share=shares, stats=stats, sums=total.sums | sums)

    def _split(self, narrow: Tensor) -> Tensors:
        return dict(zip(self._narrow, narrow.split([*self._narrow.values()]), strict=True))


def to_words(tensors: Tensors) -> Tensor:
    parts = []
    for _, value in sorted(tensors.items()):
        flat = value.cpu().double().flatten()
        high = (flat / _UNIT).trunc()
        parts += [flat - high * _UNIT, high] if len(flat) <= _FEW else [flat]
    return _round(torch.cat(parts))


def from_words(words: Tensor, like: Tensors) -> Tensors:
    """A sum of `to_words`, in float64."""
    found, at = {}, 0
    for name, value in sorted(like.items()):
        size = value.numel()
        flat = words[at : (at := at + size)].double() / _UNIT
        if size <= _FEW:
            flat += words[at : (at := at + size)]
        found[name] = flat.view(value.shape)
    return found


def _round(values: Tensor) -> Tensor:
    if not values.abs().max() <= _MAX_WIDE:
        raise OutOfRangeError
    return (values.cpu().double() * _UNIT).round().long()
