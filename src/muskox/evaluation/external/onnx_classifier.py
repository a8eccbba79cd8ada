"""Anyone's ONNX classifier, as a PyTorch module that has gradients."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor, nn

from muskox import rng
from muskox.errors import MuskoxError, first_line
from muskox.evaluation.external import onnx_metadata
from muskox.evaluation.external.loaders import ExternalModel
from muskox.models.onnx import runtime, to_torch, wrapping

_FLOATS = {"float": torch.float32, "float16": torch.float16, "double": torch.float64}
_SCORE_TYPES = {f"tensor({name})": kind for name, kind in _FLOATS.items()}
_IMAGE_TYPES = _SCORE_TYPES | {"tensor(uint8)": torch.uint8}
_OLDEST_OPSET = 11  # onnx2torch lacks many operations of those before it


class _InputAdapter(nn.Module):
    """Gives the network its images in the layout and the batch size that the file has fixed."""

    def __init__(self, network: Callable[[Tensor], Tensor], batch: int | None, layout: str) -> None:
        super().__init__()
        self.network, self.batch, self.layout = network, batch, layout

    def forward(self, x: Tensor) -> Tensor:
        x = {"CHW": x, "HWC": x.permute(0, 2, 3, 1), "HW": x[:, 0]}[self.layout].contiguous()
        if self.batch is None:
            scores = self.network(x)
        else:
            filled = torch.cat([x, x[:1].expand(-len(x) % self.batch, *x.shape[1:])])
            scores = torch.cat([self.network(part) for part in filled.split(self.batch)])[: len(x)]
        return scores.flatten(1) if scores.shape[2:] == (1, 1) else scores


def read(path: Path, *, is_attacked: bool = True) -> ExternalModel:
    try:
        # With any weights in files beside it, and from nowhere else.
        proto = wrapping.unwrap(onnx.load(path))
        content = proto.SerializeToString()
    except Exception as error:  # its errors share no other base
        raise runtime.load_error(path, error) from error
    session = runtime.open_session(content, 0, path)
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) not in (3, 4) or inputs[0].type not in _IMAGE_TYPES:
        taken = ", ".join(f"{each.type} {each.shape}" for each in inputs)
        raise MuskoxError(f"{path} takes {taken}. It must take one batch of images.")
    batch, *sides = (
        side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape
    )
    is_last = sides[-1] in (1, 3) and sides[0] not in (1, 3)
    layout = "HW" if len(sides) == 2 else "HWC" if is_last else "CHW"
    shape = {"C": 1, **dict(zip(layout, sides, strict=True))}
    channels, height, width = (shape[axis] for axis in "CHW")
    # Some files give the winning label first, as a whole number.
    if not (outputs := [each.name for each in session.get_outputs() if each.type in _SCORE_TYPES]):
        raise MuskoxError(
            f"{path} gives no scores. It must give logits or probabilities, as floats."
        )
    output, dtype = "logits" if "logits" in outputs else outputs[0], _IMAGE_TYPES[inputs[0].type]

    def run_session(x: Tensor) -> Tensor:
        pixels = x.round().clamp(0, 255) if dtype == torch.uint8 else x
        feed = {inputs[0].name: pixels.detach().to("cpu", dtype).numpy()}
        return torch.from_numpy(session.run([output], feed)[0]).to(x)

    def build(x: Tensor, classes: int) -> nn.Module:
        noise = torch.rand(x[:1].shape, generator=rng.generator(0, "onnx"))
        x = torch.cat([x[:2], x.min() + noise * (x.max() - x.min())])
        x = x.round() if dtype == torch.uint8 else x
        reference = _InputAdapter(run_session, batch, layout)
        try:
            expected = reference(x)
        except Exception as error:
            raise MuskoxError(
                f"{path} cannot take images of shape {list(x.shape[1:])}: {first_line(error)}. Set "
                "image_size and data.channels to what it expects."
            ) from error
        try:
            return _translate(proto, output, reference, x, expected) if is_attacked else reference
        except Exception as error:  # the converter raises all kinds
            raise MuskoxError(
                f"{path.name} has no gradients in PyTorch ({first_line(error)}), and attacks "
                "without them would overrate it. Give the model before it was quantised or "
                "exported, or add --suite none for its clean accuracy."
            ) from error

    model = ExternalModel(
        name=path.name,
        version=hashlib.sha256(content).hexdigest(),
        build=build,
        channels=channels,
        size=(height, width) if height and width else None,
    )
    return onnx_metadata.fill_in(model, proto.graph, session, path)


def _translate(
    proto: onnx.ModelProto, output: str, reference: _InputAdapter, x: Tensor, expected: Tensor
) -> _InputAdapter:
    is_half = any(each.data_type == TensorProto.FLOAT16 for each in proto.graph.initializer)
    plain = _simplify(proto)
    ending = _remove_ending(plain.graph, output)
    network = to_torch.convert(plain, output)

    def check(batch: int | None) -> _InputAdapter:
        adapter, point = _InputAdapter(network, batch, reference.layout).eval(), x.clone()
        logits = adapter(point.requires_grad_())
        to_torch.check_outputs(ending(logits.detach()), expected, 2e-2 if is_half else 1e-3)
        if not torch.autograd.grad(logits.square().sum(), point)[0].any():
            raise ValueError("it rounds its values, so they are all zero")
        return adapter

    with suppress(RuntimeError, ValueError):  # many files that fix their batch size take any
        return check(None)  # which is far faster
    return check(reference.batch)


def _remove_ending(graph: onnx.GraphProto, output: str) -> nn.Module:
    """Takes out a last softmax or sigmoid, which has no gradient once it saturates."""
    makers = {node.output[0]: node for node in graph.node}
    last = makers[output]
    while last.op_type in {"Cast", "Flatten", "Identity", "Reshape", "Squeeze"}:
        last = makers[last.input[0]]
    if ending := {"Softmax": nn.Softmax(1), "Sigmoid": nn.Sigmoid()}.get(last.op_type):
        last.op_type = "Identity"
        last.ClearField("attribute")
    return ending or nn.Identity()


def _simplify(proto: onnx.ModelProto) -> onnx.ModelProto:
    """In float32, and with weights that are computed from constants, as Keras's are, worked out."""
    _to_float32(proto.graph)
    stored = {each.name for each in proto.graph.initializer}
    for each in [each for each in proto.graph.input if each.name in stored]:
        proto.graph.input.remove(each)
    proto.ir_version = max(proto.ir_version, 4)  # before which, weights had to be inputs too
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath, options.log_severity_level = f"{folder}/plain.onnx", 4
        onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        plain = onnx.load(options.optimized_model_filepath)
    if any(not each.domain and each.version < _OLDEST_OPSET for each in plain.opset_import):
        plain = onnx.version_converter.convert_version(plain, _OLDEST_OPSET)
    return onnx.shape_inference.infer_shapes(plain)


def _to_float32(graph: onnx.GraphProto) -> None:
    others = {TensorProto.FLOAT16, TensorProto.DOUBLE}
    options = [each for node in graph.node for each in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in options)):
        if tensor.data_type in others:
            values = numpy_helper.to_array(tensor).astype("float32")
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in others:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for cast in (each for each in options if each.name == "to" and each.i in others):
        cast.i = TensorProto.FLOAT
