"""Arithmetic that the rules against hostile clients share."""

import torch
from torch import Tensor

from muskox.plugins import Server, Tensors

_SORTED_AT_ONCE = 2**20  # values. Sorting takes several times their memory
_ALIGNMENT = 64  # keeps each value's place in a vector, and so its rounding


def middle_mean(values: list[Tensor], cut: int) -> Tensor:
    """At each place, the mean of the values less the `cut` lowest and highest."""
    width = _ALIGNMENT * max(1, _SORTED_AT_ONCE // _ALIGNMENT // len(values))
    flat = [value.contiguous().view(-1) for value in values]
    mean = flat[0].new_empty(flat[0].shape, dtype=torch.float64)
    for start in range(0, len(mean), width):
        ordered = torch.stack([each[start : start + width] for each in flat]).sort(0).values
        mean[start : start + width] = ordered[cut : len(values) - cut].double().mean(0)
    return mean.view(values[0].shape)


def median(values: list[Tensor]) -> Tensor:
    return middle_mean(values, (len(values) - 1) // 2)


def change(weights: Tensors, server: Server, name: str) -> Tensor:
    """A model may hold a constant mask of infinities."""
    return (weights[name].double() - server.weights[name]).nan_to_num_()
