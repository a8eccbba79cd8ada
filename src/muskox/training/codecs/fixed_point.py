"""Quantises a change to whole numbers, which masks can hide exactly. Their sums wrap around.

Parameters take 32 bits ("narrow"), so masking costs no more bytes. What can be large, as
BatchNorm's variances and counts are, takes 64 ("wide"). Stored masked sums have this layout.
"""

from dataclasses import replace

import torch
from torch import Tensor

from muskox.state import Tensors, join_groups, strip_prefix
from muskox.training.codecs.change import Change
from muskox.training.job import Job

_UNIT = 2.0**24
_MAX_CHANGE = 31.0  # of a parameter in one round. With _MAX_SHARES, the sum stays inside 32 bits
_MAX_SHARES = 4.0  # times the planned total
_MAX_WIDE = 2.0**32  # which leaves 64 bits room for the most sites


class OutOfRangeError(Exception):
    """A change is too large to encode, or a sum is not one of sound changes."""


class FixedPoint:
    def __init__(self, job: Job, planned_shares: float, stats: list[str], sums: Tensors) -> None:
        """Every site encodes the same `stats`. The server reads `sums` in these shapes."""
        self._parameters = dict(job.model.named_parameters(remove_duplicate=False)).keys()
        self._planned, self._sums = planned_shares, sums
        self._stats = {name: torch.zeros(()) for name in stats}

    def encode(self, change: Change) -> Change:
        parameters, buffers = self._split(change.start)
        share, at = change.share / self._planned, 0
        narrow = torch.empty(_count(parameters), dtype=torch.int32)
        for name, start in parameters.items():
            moved = (change.end[name].to(start.device) - start).flatten()
            if not (moved.abs().max() <= _MAX_CHANGE and 0 <= share <= _MAX_SHARES):
                raise OutOfRangeError
            narrow[at : (at := at + len(moved))] = moved.mul_(share * _UNIT).round_()
        for name, start in buffers.items():
            end = change.end[name].to(start.device)  # a constant mask may hold infinities
            moved = torch.where(end == start, 0, end.double() - start.double())
            buffers[name] = moved * change.share
        stats = {
            name: change.stats.get(name, zero).double() * change.examples
            for name, zero in self._stats.items()
        }
        parts = _wide(change.share, change.examples, stats, change.sums, buffers).values()
        wide = torch.cat([part.double().flatten().cpu() for part in parts])
        if not wide.abs().max() <= _MAX_WIDE:
            raise OutOfRangeError
        words = {"narrow": narrow, "wide": (wide * _UNIT).round().long()}
        return replace(change, end={}, share=0.0, stats={}, sums=words)

    def decode(self, total: Change) -> Change:
        parameters, buffers = self._split(total.start)
        wide = _unpack(total.sums["wide"], _wide(0, 0, self._stats, self._sums, buffers))
        shares, examples = wide["counts"].tolist()
        if not 0 < shares <= _MAX_SHARES * self._planned or examples != total.examples:
            raise OutOfRangeError
        narrow = _unpack(total.sums["narrow"], parameters)
        end = {name: moved.mul_(self._planned) for name, moved in narrow.items()}
        end |= strip_prefix("weights", wide)
        for name, start in total.start.items():
            end[name].add_(start.cpu(), alpha=shares)
            if name.endswith("running_var") and (end[name] < -1e-3).any():
                raise OutOfRangeError
            end[name].div_(shares)
        stats = {name: value / examples for name, value in strip_prefix("stats", wide).items()}
        sums = {name: wide[name].to(like.dtype) for name, like in self._sums.items()}
        return replace(total, end=end, share=shares, stats=stats, sums=sums)

    def layout(self, start: Tensors) -> Tensors:
        """The shapes and types of an encoded change's `sums`."""
        parameters, buffers = self._split(start)
        wide = _wide(0, 0, self._stats, self._sums, buffers)
        return {
            "narrow": torch.empty(_count(parameters), dtype=torch.int32, device="meta"),
            "wide": torch.empty(_count(wide), dtype=torch.int64, device="meta"),
        }

    def _split(self, weights: Tensors) -> tuple[Tensors, Tensors]:
        parameters = {name: weights[name] for name in sorted(weights) if name in self._parameters}
        return parameters, {k: v for k, v in weights.items() if k not in parameters}


def _wide(share: float, examples: int, stats: Tensors, sums: Tensors, buffers: Tensors) -> Tensors:
    counts = {"counts": torch.tensor([share, examples], dtype=torch.float64)}
    return dict(sorted((counts | sums | join_groups({"stats": stats, "weights": buffers})).items()))


def _count(tensors: Tensors) -> int:
    return sum(value.numel() for value in tensors.values())


def _unpack(words: Tensor, like: Tensors) -> Tensors:
    parts = zip(like.items(), words.split([value.numel() for value in like.values()]), strict=True)
    return {name: part.double().div_(_UNIT).view(value.shape) for (name, value), part in parts}
