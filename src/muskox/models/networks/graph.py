"""A network from a description of an ONNX graph, so that it can be trained.

The description is JSON, which a run stores and a coordinator sends. It can name only the
operations here.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional

from muskox.models.kernels import stem, winograd

MOST_WEIGHTS = 500_000_000


class Operation(BaseModel, extra="forbid"):
    operation: str
    inputs: list[int | None]  # places among the values: the image, constants, weights, results
    attributes: dict[str, int | float | str | list[int]] = {}


class Weight(BaseModel, extra="forbid"):
    shape: list[Annotated[int, Field(ge=0)]]
    learnt: bool


class Description(BaseModel, extra="forbid"):
    constants: list[list[int]]
    weights: list[Weight]
    nodes: list[Operation]
    output: int


def _padded(x: Tensor, pads: list[int], value: float = 0) -> Tensor:
    """ONNX lists every axis's start, then every end. PyTorch goes from the last axis."""
    half = len(pads) // 2
    pairs = [pads[axis + end] for axis in reversed(range(half)) for end in (0, half)]
    return functional.pad(x, pairs, value=value) if any(pairs) else x


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    pads = a.get("pads", [0] * 4)
    if pads[:2] != pads[2:]:
        x, pads = _padded(x, pads), [0] * 4
    strides, dilations = a.get("strides", 1), a.get("dilations", 1)
    return functional.conv2d(x, weight, bias, strides, pads[:2], dilations, a.get("group", 1))


def _fast_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    strides, pads = set(a.get("strides", [1])), set(a.get("pads", [0]))
    if x.ndim == 4 and {*a.get("dilations", ()), a.get("group", 1)} == {1}:
        if strides == pads == {1} and winograd.fits(x, weight):
            out = winograd.convolve(x, weight)
            return out if bias is None else out.add_(bias.view(-1, 1, 1))
        if weight.shape[2:] == (7, 7) and strides == {2} and len(pads) == 1:
            return stem.convolve(x, weight, bias, *pads)
    return _conv(x, weight, bias, **a)


def _pool(pool: Callable[..., Tensor], x: Tensor, **a: Any) -> Tensor:
    counts = {"count_include_pad": bool(a.get("count_include_pad"))}
    more = counts if pool is functional.avg_pool2d else {}
    window, pads = a["kernel_shape"], a.get("pads", [0, 0])[:2]
    return pool(x, window, a.get("strides", 1), pads, ceil_mode=bool(a.get("ceil_mode")), **more)


def _normalised(x: Tensor, *values: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    """With the statistics that it came with, since a home's few faces would spoil them."""
    scale, shift, mean, variance = (each.view(-1, *[1] * (x.ndim - 2)) for each in values)
    factor = scale * (variance + epsilon).rsqrt()
    return torch.addcmul((shift - mean * factor).to(x.dtype), x, factor.to(x.dtype))


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    product: Tensor = a.get("alpha", 1) * x.flatten(1) @ (weight.T if a.get("transB") else weight)
    return product if bias is None else product + a.get("beta", 1) * bias


def _reshaped(x: Tensor, shape: list[int], **_: Any) -> Tensor:
    """The first axis stays the batch, though many files fix it at 1."""
    return x.reshape(x.shape[0], *shape[1:])


def _mean(x: Tensor, axes: list[int], keepdims: int = 1, **_: Any) -> Tensor:
    return x.mean(axes, bool(keepdims))


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "AveragePool": partial(_pool, functional.avg_pool2d),
    "BatchNormalization": _normalised,
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Div": torch.div,
    "Dropout": lambda x, *_, **__: x,
    "Flatten": lambda x, axis=1: x.flatten(axis),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "MatMul": torch.matmul,
    "MaxPool": partial(_pool, functional.max_pool2d),
    "Mul": torch.mul,
    "PRelu": lambda x, slopes: functional.prelu(x, slopes.flatten().to(x.dtype)),
    "Pad": lambda x, pads, *_, **__: _padded(x, pads),
    "ReduceMean": _mean,
    "Relu": functional.relu,
    "Reshape": _reshaped,
    "Sigmoid": torch.sigmoid,
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
}
_TUNED: dict[str, Callable[..., Tensor]] = OPERATIONS | {"Conv": _fast_conv}


class Graph(nn.Module):
    """Each weight is kept in units of its usual size, so that one learning rate suits any file."""

    tuned = False

    def __init__(self, description: Description) -> None:
        super().__init__()
        if sum(math.prod(each.shape) for each in description.weights) > MOST_WEIGHTS:
            raise ValueError(f"it has over {MOST_WEIGHTS:,} weights")
        if unknown := sorted({node.operation for node in description.nodes} - OPERATIONS.keys()):
            raise ValueError(f"it uses {', '.join(unknown)}, which muskox cannot train")
        self._description = description
        self.weights = nn.ParameterList(
            nn.Parameter(torch.ones(each.shape), each.learnt) for each in description.weights
        )
        self.units = nn.ParameterList(
            nn.Parameter(torch.ones(each.shape[:1] + [1] * (len(each.shape) - 1)), False)
            for each in description.weights
        )

    @torch.no_grad()
    def fill(self, values: list[Tensor]) -> None:
        for weight, unit, value in zip(self.weights, self.units, values, strict=True):
            if weight.requires_grad:
                overall = value.square().mean().sqrt().clamp(min=1e-3)
                if value.ndim == 4:  # a BatchNorm that was folded in gives each filter its own size
                    own = value.square().mean((1, 2, 3), keepdim=True).sqrt()
                    unit.copy_(own.clamp(min=overall / 10))
                else:  # a bias or a slope moves a whole map
                    unit.fill_(overall if value.ndim == 2 else overall / 10)
            weight.copy_(value / unit)

    def forward(self, x: Tensor) -> Tensor:
        weights = (weight * unit for weight, unit in zip(self.weights, self.units, strict=True))
        values: list[Any] = [x, *self._description.constants, *weights]
        operations = _TUNED if self.tuned else OPERATIONS
        for node in self._description.nodes:
            inputs = (None if place is None else values[place] for place in node.inputs)
            values.append(operations[node.operation](*inputs, **node.attributes))
        output: Tensor = values[self._description.output]
        return output.flatten(1)
