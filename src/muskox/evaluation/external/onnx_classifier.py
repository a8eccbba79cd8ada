"""Anyone's ONNX classifier, as a PyTorch module that has gradients."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from muskox import rng
from muskox.errors import MuskoxError, first_line
from muskox.evaluation.external.loaders import ExternalModel, Shape
from muskox.events import warn
from muskox.models.onnx import runtime, to_torch
from muskox.store.export_metadata import ExportMetadata

_IMAGE_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}
_SCORE_TYPES = {*_IMAGE_TYPES, "tensor(double)"}


class _InputAdapter(nn.Module):
    """Gives the network its images in the layout and the batch size that the file has fixed."""

    def __init__(
        self, network: Callable[[Tensor], Tensor], batch: int | None, is_channels_last: bool
    ) -> None:
        super().__init__()
        self.network, self.batch, self.is_channels_last = network, batch, is_channels_last

    def forward(self, x: Tensor) -> Tensor:
        x = (x.permute(0, 2, 3, 1) if self.is_channels_last else x).contiguous()
        if self.batch is None:
            return self.network(x)
        filled = torch.cat([x, x[:1].expand(-len(x) % self.batch, -1, -1, -1)])
        return torch.cat([self.network(part) for part in filled.split(self.batch)])[: len(x)]


def read(path: Path) -> ExternalModel:
    try:
        proto = onnx.load(path)  # with any weights in files beside it, and from nowhere else
        content = proto.SerializeToString()
    except Exception as error:  # its errors share no other base
        raise runtime.load_error(path, error) from error
    session = runtime.open_session(content, 0, path)
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _IMAGE_TYPES:
        taken = ", ".join(f"{each.type} {each.shape}" for each in inputs)
        raise MuskoxError(f"{path} takes {taken}. It must take one batch of float images.")
    batch, *sides = (
        side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape
    )
    is_channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
    channels, height, width = (sides[2], *sides[:2]) if is_channels_last else sides
    # Some files give the winning label first, as a whole number.
    if not (outputs := [each.name for each in session.get_outputs() if each.type in _SCORE_TYPES]):
        raise MuskoxError(
            f"{path} gives no scores. It must give logits or probabilities, as floats."
        )
    output, dtype = "logits" if "logits" in outputs else outputs[0], _IMAGE_TYPES[inputs[0].type]

    def run_session(x: Tensor) -> Tensor:
        feed = {inputs[0].name: x.detach().to("cpu", dtype).numpy()}
        return torch.from_numpy(session.run([output], feed)[0]).to(x)

    def build(shape: Shape, classes: int) -> nn.Module:
        x = torch.rand(3, *shape, generator=rng.generator(0, "onnx"))
        reference = _InputAdapter(run_session, batch, is_channels_last)
        try:
            expected = reference(x)
        except Exception as error:
            raise MuskoxError(
                f"{path} cannot take images of shape {list(shape)}: {first_line(error)}. Set "
                "image_size and data.channels to what it expects."
            ) from error
        try:
            return _translated(proto, output, reference, x, expected)
        except Exception as error:  # the converter raises all kinds
            warn(
                f"{path.name} cannot be run in PyTorch ({first_line(error)}), so it has no "
                "gradients. Only --suite standard attacks it in earnest, and slowly."
            )
            return reference

    own = ExportMetadata.from_session(session, path)
    return ExternalModel(
        name=path.name,
        version=hashlib.sha256(content).hexdigest(),
        build=build,
        channels=channels,
        size=(height, width) if height and width else None,
        classes=own.classes if own else (),
        window=own.window if own else None,
    )


def _translated(
    proto: onnx.ModelProto, output: str, reference: _InputAdapter, x: Tensor, expected: Tensor
) -> _InputAdapter:
    network = to_torch.convert(proto, output)

    def check(batch: int | None) -> _InputAdapter:
        adapter = _InputAdapter(network, batch, reference.is_channels_last).eval()
        with torch.no_grad():
            to_torch.check_outputs(adapter(x), expected)
        return adapter

    with suppress(RuntimeError, ValueError):  # many files that fix their batch size take any
        return check(None)  # which is far faster
    return check(reference.batch)
