"""Quantises a change to whole numbers, which masks can hide exactly. Their sums wrap around.

Parameters take 32 bits ("narrow"), so masking costs no more bytes. What can be large, as
BatchNorm's variances and counts are, takes 64 or more ("wide").
"""

from dataclasses import replace

import torch
from torch import Tensor

from muskox.privacy.secure_aggregation import ROWS
from muskox.state import Tensors, join_groups, strip_prefix
from muskox.training.codecs.change import ABSURD, OBJECTIVE, Change, VoidError
from muskox.training.job import Job

_UNIT = 2.0**24
_MAX_CHANGE = 31.0  # of a parameter in one round. With _MAX_SHARES, the sum stays inside 32 bits
_MAX_SHARES = 4.0  # times the planned total
_MAX_WIDE = 2.0**30  # which leaves 64 bits room for the most sites
_FEW = 4096  # values. A tensor of no more may hold counts, and gets a second word for each


class OutOfRangeError(Exception):
    """A change is too large to encode."""


class FixedPoint:
    def __init__(self, job: Job, planned_shares: float, stats: list[str], sums: Tensors) -> None:
        """Every site encodes the same `stats`. The server reads `sums` in these shapes."""
        self._parameters = dict(job.model.named_parameters(remove_duplicate=False)).keys()
        self._planned, self._sums = planned_shares, sums
        self._stats = {name: torch.zeros(()) for name in stats}
        self._by_class = [f"{OBJECTIVE}/{name}" for name in job.methods.objective.by_class]

    def encode(self, change: Change) -> Change:
        parameters, buffers = self._split(change.start)
        share, at = change.share / self._planned, 0
        narrow = torch.empty(sum(map(Tensor.numel, parameters.values())), dtype=torch.int32)
        for name, start in parameters.items():
            moved = (change.end[name].to(start.device) - start).flatten()
            if not (moved.abs().max() <= _MAX_CHANGE and 0 <= share <= _MAX_SHARES):
                raise OutOfRangeError
            narrow[at : (at := at + len(moved))] = moved.mul_(share * _UNIT).round_()
        for name, start in buffers.items():
            end = change.end[name].to(start.device)  # a constant mask may hold infinities
            buffers[name] = torch.where(end == start, 0, end.double() - start.double()) * share
        stats = {
            name: change.stats.get(name, zero).double() * change.examples
            for name, zero in self._stats.items()
        }
        sums = dict(change.sums)
        rows = [sums.pop(name) for name in self._by_class]
        wide = _wide(change.share, change.examples, stats, sums, buffers)
        words = {"narrow": narrow, "wide": to_words(wide)} | _to_rows(rows)
        return replace(change, end={}, share=0.0, stats={}, sums=words)

    def decode(self, total: Change) -> Change:
        parameters, buffers = self._split(total.start)
        wide = from_words(total.sums["wide"], self._list_wide(buffers))
        shares, examples = wide["counts"].tolist()
        if not 0 < shares <= _MAX_SHARES * self._planned or examples != total.examples:
            raise VoidError(ABSURD)
        if widths := [self._sums[name][0].numel() for name in self._by_class]:
            wide |= zip(
                self._by_class, (total.sums[ROWS].double() / _UNIT).split(widths, 1), strict=True
            )
        parts = total.sums["narrow"].split([*map(Tensor.numel, parameters.values())])
        end = {k: part.double().div_(_UNIT) for k, part in zip(parameters, parts, strict=True)}
        end |= strip_prefix("weights", wide)
        for name, start in total.start.items():
            end[name] = end[name].view(start.shape).mul_(self._planned / shares).add_(start.cpu())
            if name.endswith("running_var") and (end[name] < -1e-3).any():
                raise VoidError(ABSURD)
        stats = {name: value / examples for name, value in strip_prefix("stats", wide).items()}
        sums = {k: wide[k].reshape(each.shape).to(each.dtype) for k, each in self._sums.items()}
        return replace(total, end=end, share=shares, stats=stats, sums=sums)

    def zeros(self, start: Tensors) -> Tensors:
        """In the shapes of an encoded change's `sums`."""
        (parameters, buffers), rows = self._split(start), [self._sums[k] for k in self._by_class]
        wide = {name: torch.zeros(like.shape) for name, like in self._list_wide(buffers).items()}
        narrow = torch.zeros(sum(map(Tensor.numel, parameters.values())), dtype=torch.int32)
        return {"narrow": narrow, "wide": to_words(wide)} | _to_rows([*map(torch.zeros_like, rows)])

    def _list_wide(self, buffers: Tensors) -> Tensors:
        sums = {name: like for name, like in self._sums.items() if name not in self._by_class}
        return _wide(0, 0, self._stats, sums, buffers)

    def _split(self, weights: Tensors) -> tuple[Tensors, Tensors]:
        parameters = {name: weights[name] for name in sorted(weights) if name in self._parameters}
        return parameters, {k: v for k, v in weights.items() if k not in parameters}


def _wide(share: float, examples: int, stats: Tensors, sums: Tensors, buffers: Tensors) -> Tensors:
    counts = {"counts": torch.tensor([share, examples], dtype=torch.float64)}
    return counts | sums | join_groups({"stats": stats, "weights": buffers})


def _to_rows(tables: list[Tensor]) -> Tensors:
    return {ROWS: _round(torch.cat([t.reshape(len(t), -1) for t in tables], 1))} if tables else {}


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
