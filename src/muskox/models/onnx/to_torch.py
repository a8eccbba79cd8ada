"""Converting an ONNX graph to a PyTorch module with onnx2torch, for scoring and for training."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx2torch
from onnx import helper, inliner, numpy_helper
from onnx2torch.node_converters.registry import add_converter
from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node
from torch import Tensor, nn

from muskox.models.onnx import layers

OPSET = 17  # the last that onnx2torch knows throughout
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
    proto, own = inliner.inline_local_functions(model), dict(replacements or {})
    kept = [each for each in proto.graph.output if each.name == output]
    proto.graph.ClearField("output")
    proto.graph.output.extend(kept)
    _downgrade(proto, own)
    proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    for number, node in enumerate(proto.graph.node):  # onnx2torch would make some names alike
        node.name = f"node{number}"
    warnings.filterwarnings("ignore", module="onnx2torch")  # of its own internals, on every pass
    network: nn.Module = onnx2torch.convert(proto)
    for node in proto.graph.node:
        if node.output[0] in own:
            network.add_module(f"{_DOMAIN}/{node.name}", own[node.output[0]])
    return network


def check_outputs(converted: Tensor, expected: Tensor, tolerance: float = 1e-3) -> None:
    """`expected` is what ONNX Runtime gives. `tolerance` is a share of its largest value."""
    limit = tolerance * expected.abs().max()
    if converted.shape != expected.shape or not (converted - expected).abs().max() <= limit:
        raise ValueError("its conversion to PyTorch gives other outputs than ONNX Runtime does")


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    stored = {each.name: each for each in graph.initializer}
    return stored | {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _downgrade(proto: onnx.ModelProto, own: dict[str, nn.Module]) -> None:
    """Rewrites the graph for OPSET, in place. ONNX's own converter only goes up."""
    stored = constants(proto.graph)
    known = set(stored)
    nodes = [*_replace_nodes(proto.graph, stored, own)]
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    for name in sorted(stored.keys() - known):
        value = numpy_helper.to_array(stored[name])
        proto.graph.initializer.append(numpy_helper.from_array(value, name))
    for opset in proto.opset_import:
        opset.version = opset.version if opset.domain else min(opset.version, OPSET)


def _replace_nodes(
    graph: onnx.GraphProto, stored: dict[str, Any], own: dict[str, nn.Module]
) -> Iterator[onnx.NodeProto]:
    """It adds to `own` the modules for what onnx2torch lacks."""
    for node in graph.node:
        options, first = attributes(node), node.output[0]
        if first not in own and (module := layers.find_replacement(node.op_type, options)):
            own[first] = module
        if first in own:
            yield helper.make_node(_PLACEHOLDER, node.input, node.output, domain=_DOMAIN)
        elif node.op_type in {"Conv", "MaxPool"} and layers.is_same(options):
            is_conv, padded = node.op_type == "Conv", f"{first}/padded"
            kernel = {"kernel_shape": [*stored[node.input[1]].dims[2:]]} if is_conv else {}
            own[padded] = layers.Padding(options | kernel, 0 if is_conv else -math.inf)
            graph.value_info.append(helper.make_tensor_value_info(padded, 1, [None] * 4))
            yield helper.make_node(_PLACEHOLDER, node.input[:1], [padded], domain=_DOMAIN)
            options = {name: v for name, v in options.items() if name not in {"auto_pad", "pads"}}
            yield helper.make_node(node.op_type, [padded, *node.input[1:]], node.output, **options)
        else:
            yield from _downgrade_node(node, stored)


def _downgrade_node(node: onnx.NodeProto, stored: dict[str, Any]) -> list[onnx.NodeProto]:
    """Undoes what later opsets changed in the operations that image classifiers use."""
    options, inputs, first = attributes(node), list(node.input), node.output[0]
    if node.op_type == "Identity" and inputs[0] in stored:  # PyTorch shares equal weights so
        stored[first] = stored[inputs[0]]
        return []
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
