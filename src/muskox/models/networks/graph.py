"""An ONNX graph as a network that can be trained.

Its architecture is kept apart from its weights, as JSON that a run stores and a coordinator sends.
That can name only the operations listed here, so it cannot run code.
"""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional

from muskox.models.kernels import layers

if TYPE_CHECKING:
    import onnx

MOST_WEIGHTS = 500_000_000
# The inputs of each operation that training may change.
_LEARNT = {
    "Conv": (1, 2),
    "Gemm": (1, 2),
    "MatMul": (1,),
    "PRelu": (1,),
    "BatchNormalization": (1, 2),
}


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


def _pad(x: Tensor, pads: list[int], value: float = 0) -> Tensor:
    """ONNX lists every axis's start, then every end. PyTorch goes from the last axis."""
    half = len(pads) // 2
    pairs = [pads[axis + end] for axis in reversed(range(half)) for end in (0, half)]
    return functional.pad(x, pairs, value=value) if any(pairs) else x


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    pads = a.get("pads", [0] * 4)
    if pads[:2] != pads[2:]:
        x, pads = _pad(x, pads), [0] * 4
    strides, dilations = a.get("strides", 1), a.get("dilations", 1)
    return functional.conv2d(x, weight, bias, strides, pads[:2], dilations, a.get("group", 1))


def _batch_norm(x: Tensor, *values: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    """With the statistics that it came with, since a home's few faces would spoil them."""
    scale, shift, mean, variance = (each.view(-1, *[1] * (x.ndim - 2)) for each in values)
    factor = scale * (variance + epsilon).rsqrt()
    return torch.addcmul((shift - mean * factor).to(x.dtype), x, factor.to(x.dtype))


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    product: Tensor = a.get("alpha", 1) * x.flatten(1) @ (weight.T if a.get("transB") else weight)
    return product if bias is None else product + a.get("beta", 1) * bias


# onnx2torch's forms of these cannot be trained as we need. They own their weights, read shapes from
# tensors (which no CUDA graph or export can follow), round more, or change in training mode.
_REPLACED: dict[str, Callable[..., Tensor]] = {
    "BatchNormalization": _batch_norm,
    "Clip": torch.clamp,
    "Conv": _conv,
    "Dropout": lambda x, *_, **__: x,
    "Gemm": _gemm,
    "PRelu": lambda x, slopes: functional.prelu(x, slopes.flatten().to(x.dtype)),
    "Pad": lambda x, pads, *_, **__: _pad(x, pads),
    "ReduceMean": lambda x, axes, keepdims=1, **_: x.mean(axes, bool(keepdims)),
    # The first axis stays the batch, though many files fix it at 1.
    "Reshape": lambda x, shape, **_: x.reshape(x.shape[0], *shape[1:]),
}
_POOLS = {"AveragePool", "GlobalAveragePool", "MaxPool"}
_ACTIVATIONS = {"HardSwish", "Identity", "LeakyRelu", "Relu", "Sigmoid"}
_OTHERS = {"Add", "Concat", "Div", "Flatten", "MatMul", "Mul", "Sub", "Transpose"}
OPERATIONS = {*_REPLACED, *_POOLS, *_ACTIVATIONS, *_OTHERS}


class Replacement(nn.Module):
    def __init__(self, node: Operation) -> None:
        super().__init__()
        self._name, self.tuned = node.operation, False
        self._attributes: dict[str, Any] = node.attributes

    def forward(self, *inputs: Any) -> Tensor:
        a = self._attributes
        is_tuned = self.tuned and self._name == "Conv"
        if is_tuned and {*a.get("dilations", ()), a.get("group", 1)} == {1}:
            geometry = [*{*a.get("strides", [1])}, *{*a.get("pads", [0])}]
            if len(geometry) == 2:
                x, weight, bias, *_ = *inputs, None
                return layers.convolve(self, x, weight, bias, *geometry)
        return _REPLACED[self._name](*inputs, **a)


class Graph(nn.Module):
    """Each weight is kept in units of its usual size, so that one learning rate suits any file."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        if sum(math.prod(each.shape) for each in description.weights) > MOST_WEIGHTS:
            raise ValueError(f"it has over {MOST_WEIGHTS:,} weights")
        if unknown := sorted({node.operation for node in description.nodes} - OPERATIONS):
            raise ValueError(f"it uses {', '.join(unknown)}, which muskox cannot train")
        self._constants, self.layers = description.constants, _convert(description)
        self.weights = nn.ParameterList(
            nn.Parameter(torch.ones(each.shape), each.learnt) for each in description.weights
        )
        self.units = nn.ParameterList(
            nn.Parameter(torch.ones(each.shape[:1] + [1] * (len(each.shape) - 1)), False)
            for each in description.weights
        )

    @torch.no_grad()
    def load_values(self, values: list[Tensor]) -> None:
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
        output: Tensor = self.layers(None, x, *self._constants, *weights)
        return output.flatten(1)


def _convert(description: Description) -> nn.Module:
    """A module without state. It takes None, the image, the constants and the weights."""
    from onnx import TensorProto, helper

    from muskox.models.onnx import to_torch

    first = 1 + len(description.constants) + len(description.weights)
    results = dict(enumerate(description.nodes, first))
    nodes = []
    for place, node in results.items():
        nodes.append(helper.make_node(node.operation, [*map(str, node.inputs)], [str(place)]))
        nodes[-1].attribute.extend(helper.make_attribute(*each) for each in node.attributes.items())

    def declare(places: Iterable[int | None], shape: list[None] | None = None) -> list[Any]:
        return [helper.make_tensor_value_info(str(p), TensorProto.FLOAT, shape) for p in places]

    inputs, outputs = declare([None, *range(first)]), declare([description.output])
    # onnx2torch picks a pooling layer by its input's number of axes.
    pooled = declare({n.inputs[0] for n in description.nodes if n.operation in _POOLS}, [None] * 4)
    graph = helper.make_graph(nodes, "graph", inputs, outputs, value_info=pooled)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", to_torch.OPSET)])
    own = {str(p): Replacement(node) for p, node in results.items() if node.operation in _REPLACED}
    return to_torch.convert(model, str(description.output), own)


def describe(graph: "onnx.GraphProto", output: str) -> tuple[Description, list[Tensor]]:
    """The part of the graph that computes `output`, and the values of its weights."""
    from onnx import numpy_helper

    from muskox.models.onnx import to_torch, wrapping

    stored = {name: numpy_helper.to_array(v) for name, v in to_torch.constants(graph).items()}
    nodes = [node for node in wrapping.find_sources(graph, output) if node.op_type != "Constant"]
    used = {output, *(name for node in nodes for name in node.input)}
    integers = {k: v for k, v in stored.items() if k in used and v.dtype.kind != "f"}
    floats = {k: v for k, v in stored.items() if k in used and v.dtype.kind == "f"}
    image = next(each.name for each in graph.input if each.name not in stored)
    order = [image, *integers, *floats, *(node.output[0] for node in nodes)]
    places = {name: place for place, name in enumerate(order)}
    learnt = {
        name
        for node in nodes
        for position, name in enumerate(node.input)
        if position in _LEARNT.get(node.op_type, ())
    }
    description = Description(
        constants=[value.astype(int).reshape(-1).tolist() for value in integers.values()],
        weights=[Weight(shape=list(v.shape), learnt=k in learnt) for k, v in floats.items()],
        nodes=[
            Operation(
                operation=node.op_type,
                inputs=[places[name] if name else None for name in node.input],
                attributes=to_torch.attributes(node),
            )
            for node in nodes
        ],
        output=places[output],
    )
    return description, [torch.tensor(value, dtype=torch.float32) for value in floats.values()]
