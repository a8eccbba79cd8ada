"""Writing a run's model as one ONNX file, which is checked before it is saved."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from muskox import files, rng
from muskox.data.transforms import resize
from muskox.errors import MuskoxError, first_line
from muskox.models.classifier import Classifier
from muskox.models.mixture import Mixture
from muskox.models.onnx.runtime import MAX_BYTES
from muskox.report import writer
from muskox.serving import predictor
from muskox.serving.predictor import Predictor
from muskox.serving.torch_predictor import from_classifier
from muskox.store import export_metadata
from muskox.store.run_folder import RunFolder
from muskox.store.saved_model import load_model, parse_trade

OPSET = 18
TOLERANCE = 1e-3  # of the largest value of an output
_PADDED = "scaled to fit the input, bilinear with antialiasing, and centred on black"
_PREPROCESSING = {
    "orientation": "upright, by the EXIF tag",
    "colours": "sRGB, on white where transparent; grey is 0.299 R + 0.587 G + 0.114 B",
    "resize": "stretched to the input's height and width, bilinear with antialiasing",
    "layout": "NCHW",
    "range": [0, 1],
    "normalisation": "inside the model",
}


class _Outputs(nn.Module):
    def __init__(self, classifier: Classifier | Mixture) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = self.classifier.features_and_logits(x)
        return logits, features


def export(run: Path, out: Path, trade: object = 0) -> float:
    """Gives the largest difference from PyTorch's outputs, as a share of their largest value."""
    classifier = load_model(run, trade=(points := parse_trade(trade)))
    if sum(value.nbytes for value in classifier.state_dict().values()) > MAX_BYTES:
        raise MuskoxError(
            f"The model in {run} is past ONNX's limit of 2 GiB for one file. Use the run folder."
        )
    reference = from_classifier(classifier, run)
    content = _serialise(_to_onnx(classifier, run), reference)
    difference = _difference(predictor.from_onnx(content, out), reference)
    if not difference <= TOLERANCE:
        raise MuskoxError(
            f"The ONNX model's outputs differ from PyTorch's by {difference:.2g} of their size, "
            f"past the limit of {TOLERANCE:g}, so nothing was written. Use the run folder, or "
            "train another model.name."
        )
    files.write(out, content)
    _mark_in_report(RunFolder.existing(run), points)
    return difference


def _mark_in_report(folder: RunFolder, trade: float) -> None:
    curves = folder.trade()
    if curves and curves.exported != trade and os.access(folder.path, os.W_OK):
        folder.save_trade(curves.changed(exported=trade))
        writer.write_report([folder], folder.report)


def _to_onnx(classifier: Classifier | Mixture, run: Path) -> onnx.ModelProto:
    try:
        with _quiet():
            program = torch.onnx.export(
                _Outputs(classifier).eval(),
                (torch.zeros(2, *classifier.input_shape),),  # a batch of 1 would be taken as fixed
                input_names=[predictor.INPUT],
                output_names=predictor.OUTPUTS,
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise MuskoxError(
            f"PyTorch cannot translate the model in {run} to ONNX: "
            f"{first_line(error.__cause__ or error)}. Use the run folder, or train another "
            "model.name."
        ) from error
    assert program is not None
    return program.model_proto


def _serialise(proto: onnx.ModelProto, model: Predictor) -> bytes:
    # PyTorch leaves a stack trace on each node, with the paths of this machine in it.
    for part in (proto.graph, *proto.graph.node):
        part.ClearField("metadata_props")
    description = {
        "format": 3 if model.pad else len(model.window) if model.window else 1,
        "classes": model.classes,
        "input_shape": model.input_shape,
        "preprocessing": {"channels": "grey" if model.input_shape[0] == 1 else "RGB"}
        | _PREPROCESSING
        | ({"resize": _PADDED} if model.pad else {}),
        "fingerprint": model.fingerprint,
        "window": model.window,
        "pad": model.pad,
        "population": model.population and model.population.plain(),
    }
    metadata = json.dumps(description, ensure_ascii=False)
    onnx.helper.set_model_props(proto, {export_metadata.KEY: metadata})
    proto.producer_name, proto.producer_version = "muskox", version("muskox")
    content: bytes = proto.SerializeToString()
    return content


def _difference(exported: Predictor, reference: Predictor) -> float:
    """On noise, blobs, black and white, in batches of other sizes than the one that was traced."""
    channels, height, width = reference.input_shape
    noise = torch.rand(3, channels, height, width, generator=rng.generator(0, "export"))
    blobs = resize(noise[:, :, :4, :4], (height, width))
    x = torch.cat([noise, blobs, torch.zeros_like(noise[:1]), torch.ones_like(noise[:1])]).numpy()
    parts = [exported.run(batch) for batch in np.split(x, [1])]
    got = (np.concatenate(output) for output in zip(*parts, strict=True))
    differences = [
        np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1e-6)
        for ours, theirs in zip(got, reference.run(x), strict=True)
    ]
    return float(np.max(differences))  # unlike the built-in, it keeps a NaN


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, which a user can do nothing about."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
