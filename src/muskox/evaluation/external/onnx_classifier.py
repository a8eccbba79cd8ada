"""Anyone's ONNX classifier, as a PyTorch module that has gradients."""

import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, inliner, numpy_helper
from torch import Tensor, nn

from muskox import rng
from muskox.errors import MuskoxError, first_line
from muskox.evaluation.external.loaders import ExternalModel, Shape
from muskox.events import warn
from muskox.serving import predictor

_OPSET = 17  # the last that onnx2torch knows throughout
_TOLERANCE = 1e-3
_KINDS = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}
_SCORES = {*_KINDS, "tensor(double)"}


class _Fed(nn.Module):
    """It hands the network its images in the layout and the batches that the file has fixed."""

    def __init__(
        self, network: Callable[[Tensor], Tensor], batch: int | None, is_last: bool
    ) -> None:
        super().__init__()
        self.network, self._batch, self._is_last = network, batch, is_last

    def forward(self, x: Tensor) -> Tensor:
        x = (x.permute(0, 2, 3, 1) if self._is_last else x).contiguous()
        if self._batch is None:
            return self.network(x)
        filled = torch.cat([x, x[:1].expand(-len(x) % self._batch, -1, -1, -1)])
        return torch.cat([self.network(part) for part in filled.split(self._batch)])[: len(x)]


def read(path: Path) -> ExternalModel:
    try:
        proto = onnx.load(path)  # with any weights in files beside it, and from nowhere else
        content = proto.SerializeToString()
        session = predictor.open_session(content, 0)
    except Exception as error:  # their errors share no other base
        raise MuskoxError(
            f"{path} cannot be loaded as an ONNX model: {first_line(error)}."
        ) from error
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _KINDS:
        taken = ", ".join(f"{each.type} {each.shape}" for each in inputs)
        raise MuskoxError(f"{path} takes {taken}. It must take one batch of float images.")
    batch, *sides = (
        side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape
    )
    is_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
    channels, height, width = (sides[2], *sides[:2]) if is_last else sides
    # Some files give the winning label first, as a whole number.
    if not (outputs := [each.name for each in session.get_outputs() if each.type in _SCORES]):
        raise MuskoxError(
            f"{path} gives no scores. It must give logits or probabilities, as floats."
        )
    output, kind = "logits" if "logits" in outputs else outputs[0], _KINDS[inputs[0].type]

    def runtime(x: Tensor) -> Tensor:
        feed = {inputs[0].name: x.detach().to("cpu", kind).numpy()}
        return torch.from_numpy(session.run([output], feed)[0]).to(x)

    def build(shape: Shape, classes: int) -> nn.Module:
        x = torch.rand(3, *shape, generator=rng.generator(0, "onnx"))
        reference = _Fed(runtime, batch, is_last)
        try:
            wanted = reference(x)
        except Exception as error:
            raise MuskoxError(
                f"{path} cannot take images of shape {list(shape)}: {first_line(error)}. Set "
                "image_size and data.channels to what it expects."
            ) from error
        try:
            return _checked(_translated(proto, output), x, wanted, batch, is_last)
        except Exception as error:  # the converter raises all kinds
            warn(
                f"{path.name} cannot be run in PyTorch ({first_line(error)}), so it has no "
                "gradients. Only --suite standard attacks it in earnest, and slowly."
            )
            return reference

    is_ours = predictor.METADATA_KEY in session.get_modelmeta().custom_metadata_map
    own = predictor.of_session(session, path) if is_ours else None
    return ExternalModel(
        name=path.name,
        version=hashlib.sha256(content).hexdigest(),
        build=build,
        channels=channels,
        size=(height, width) if height and width else None,
        classes=own.classes if own else (),
        window=own.window if own else None,
    )


def _checked(
    network: nn.Module, x: Tensor, wanted: Tensor, batch: int | None, is_last: bool
) -> _Fed:
    """Many files that fix their batch take any, which is far faster."""
    for size in dict.fromkeys([None, batch]):
        fed = _Fed(network, size, is_last).eval()
        try:
            with torch.no_grad():
                got = fed(x)
        except RuntimeError:
            if size == batch:
                raise
            continue
        if (
            got.shape == wanted.shape
            and (got - wanted).abs().max() <= _TOLERANCE * wanted.abs().max()
        ):
            return fed
    raise ValueError("its translation gives other outputs than ONNX Runtime does")


def _translated(original: onnx.ModelProto, output: str) -> nn.Module:
    import onnx2torch

    proto = inliner.inline_local_functions(original)
    kept = [each for each in proto.graph.output if each.name == output]
    proto.graph.ClearField("output")
    proto.graph.output.extend(kept)
    stored = {each.name: each for each in proto.graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in proto.graph.node if n.op_type == "Constant"}
    known = set(stored)
    nodes = [older for node in proto.graph.node for older in _in_older_terms(node, stored)]
    for number, node in enumerate(nodes):  # onnx2torch would make some of their names alike
        node.name = f"node{number}"
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    for name in sorted(stored.keys() - known):
        proto.graph.initializer.append(
            numpy_helper.from_array(numpy_helper.to_array(stored[name]), name)
        )
    for opset in proto.opset_import:
        opset.version = opset.version if opset.domain else min(opset.version, _OPSET)
    warnings.filterwarnings("ignore", module="onnx2torch")  # of its own internals, on every pass
    network: nn.Module = onnx2torch.convert(proto)
    return network


def _in_older_terms(node: onnx.NodeProto, stored: dict[str, Any]) -> list[onnx.NodeProto]:
    """What later opsets changed in the operations of image classifiers. ONNX converts only up."""
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    inputs, (first, *_) = list(node.input), node.output
    if node.op_type == "Identity" and inputs[0] in stored:  # PyTorch shares equal weights so
        stored[first] = stored[inputs[0]]
        return []
    if node.op_type == "Gelu":
        return _gelu(inputs[0], first)
    if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
        attributes.pop("noop_with_empty_axes", None)
        if len(inputs) > 1:
            attributes["axes"] = numpy_helper.to_array(stored[inputs.pop()]).reshape(-1).tolist()
    elif node.op_type in {"Reshape", "Split", "Cast", "AveragePool"}:
        for name in ("allowzero", "num_outputs", "saturate", "dilations"):
            attributes.pop(name, None)
    else:
        return [node]
    return [helper.make_node(node.op_type, inputs, node.output, node.name, **attributes)]


def _gelu(x: str, y: str) -> list[onnx.NodeProto]:
    values = {"root": 0.5**0.5, "one": 1.0, "half": 0.5}
    constants = [
        helper.make_node("Constant", [], [f"{y}/{name}"], value_float=value)
        for name, value in values.items()
    ]
    return [
        *constants,
        helper.make_node("Mul", [x, f"{y}/root"], [f"{y}/scaled"]),
        helper.make_node("Erf", [f"{y}/scaled"], [f"{y}/erf"]),
        helper.make_node("Add", [f"{y}/erf", f"{y}/one"], [f"{y}/twice"]),
        helper.make_node("Mul", [f"{y}/twice", f"{y}/half"], [f"{y}/share"]),
        helper.make_node("Mul", [x, f"{y}/share"], [y]),
    ]
