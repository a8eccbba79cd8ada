"""Converting an ONNX graph to a PyTorch module with onnx2torch, for scoring and for training."""

import warnings
from collections.abc import Mapping
from typing import Any

import onnx
import onnx2torch
from onnx import helper, inliner, numpy_helper
from onnx2torch.node_converters.registry import add_converter
from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node
from torch import Tensor, nn

OPSET = 17  # the last that onnx2torch knows throughout
_TOLERANCE = 1e-3  # of the largest output
_DOMAIN, _PLACEHOLDER = "muskox", "Placeholder"

add_converter(_PLACEHOLDER, 1, _DOMAIN)(
    lambda node, _: OperationConverterResult(nn.Identity(), onnx_mapping_from_node(node))
)


def convert(
    model: onnx.ModelProto, output: str, replacements: Mapping[str, nn.Module] | None = None
) -> nn.Module:
    """A module from the graph's inputs to one of its outputs.

    A module in `replacements` takes the place of the node whose result has that name.
    """
    proto, own = inliner.inline_local_functions(model), replacements or {}
    kept = [each for each in proto.graph.output if each.name == output]
    proto.graph.ClearField("output")
    proto.graph.output.extend(kept)
    for node in proto.graph.node:
        if node.output[0] in own:
            node.domain, node.op_type = _DOMAIN, _PLACEHOLDER
    _downgrade(proto)
    proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    for number, node in enumerate(proto.graph.node):  # onnx2torch would make some names alike
        node.name = f"node{number}"
    warnings.filterwarnings("ignore", module="onnx2torch")  # of its own internals, on every pass
    network: nn.Module = onnx2torch.convert(proto)
    for node in proto.graph.node:
        if node.output[0] in own:
            network.add_module(f"{_DOMAIN}/{node.name}", own[node.output[0]])
    return network


def check_outputs(converted: Tensor, expected: Tensor) -> None:
    """`expected` is what ONNX Runtime gives for the same inputs."""
    limit = _TOLERANCE * expected.abs().max()
    if converted.shape != expected.shape or not (converted - expected).abs().max() <= limit:
        raise ValueError("its conversion to PyTorch gives other outputs than ONNX Runtime does")


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    stored = {each.name: each for each in graph.initializer}
    return stored | {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _downgrade(proto: onnx.ModelProto) -> None:
    """Rewrites the graph for OPSET, in place. ONNX's own converter only goes up."""
    stored = constants(proto.graph)
    known = set(stored)
    nodes = [older for node in proto.graph.node for older in _downgrade_node(node, stored)]
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    for name in sorted(stored.keys() - known):
        proto.graph.initializer.append(
            numpy_helper.from_array(numpy_helper.to_array(stored[name]), name)
        )
    for opset in proto.opset_import:
        opset.version = opset.version if opset.domain else min(opset.version, OPSET)


def _downgrade_node(node: onnx.NodeProto, stored: dict[str, Any]) -> list[onnx.NodeProto]:
    """Undoes what later opsets changed in the operations that image classifiers use."""
    options, inputs, first = attributes(node), list(node.input), node.output[0]
    if node.op_type == "Identity" and inputs[0] in stored:  # PyTorch shares equal weights so
        stored[first] = stored[inputs[0]]
        return []
    if node.op_type == "Gelu":
        return _expand_gelu(inputs[0], first)
    if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
        options.pop("noop_with_empty_axes", None)
        if len(inputs) > 1:
            options["axes"] = numpy_helper.to_array(stored[inputs.pop()]).reshape(-1).tolist()
    elif node.op_type in {"Reshape", "Split", "Cast", "AveragePool"}:
        for name in ("allowzero", "num_outputs", "saturate", "dilations"):
            options.pop(name, None)
    else:
        return [node]
    return [helper.make_node(node.op_type, inputs, node.output, node.name, **options)]


def _expand_gelu(x: str, y: str) -> list[onnx.NodeProto]:
    values = {"root": 0.5**0.5, "one": 1.0, "half": 0.5}
    factors = [
        helper.make_node("Constant", [], [f"{y}/{name}"], value_float=value)
        for name, value in values.items()
    ]
    return [
        *factors,
        helper.make_node("Mul", [x, f"{y}/root"], [f"{y}/scaled"]),
        helper.make_node("Erf", [f"{y}/scaled"], [f"{y}/erf"]),
        helper.make_node("Add", [f"{y}/erf", f"{y}/one"], [f"{y}/twice"]),
        helper.make_node("Mul", [f"{y}/twice", f"{y}/half"], [f"{y}/share"]),
        helper.make_node("Mul", [x, f"{y}/share"], [y]),
    ]
