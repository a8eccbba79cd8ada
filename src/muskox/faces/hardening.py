"""`muskox faces harden` and `train`: a face model as a run's first weights."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch.nn import functional

from muskox import files, rng
from muskox.config.resolved import ResolvedModel
from muskox.config.settings import MOST_CONFIG
from muskox.config.values import UNLABELLED
from muskox.errors import MuskoxError, first_line
from muskox.faces.detection import alignment
from muskox.faces.models import face_model, model_files
from muskox.faces.models.face_model import FaceModel
from muskox.faces.models.model_files import ModelFile
from muskox.models.classifier import Classifier
from muskox.models.networks import embedder
from muskox.models.networks.graph import describe
from muskox.models.onnx import to_torch, wrapping
from muskox.store import tensor_files
from muskox.store.records import ModelCard
from muskox.store.run_folder import RunFolder

_SHAPE = (3, alignment.SIDE, alignment.SIDE)


def prepare_start(typed: Path, *, classifies: bool) -> Path:
    """The run's first weights, cached by the model's fingerprint so that the command resumes."""
    if model_files.is_run(typed):
        _refuse_classifier(typed)
        return typed.expanduser().resolve()  # it still holds the original
    source = model_files.read(typed)
    model = face_model.from_file(source, 1)
    name = model.fingerprint[:16] + "-centred" * classifies
    path = files.data_home() / "face-models" / f"{name}.safetensors"
    if path.exists():  # a resume compares its hash, and another number of cores rounds otherwise
        return path
    if model.input_shape[0] != 3:
        raise MuskoxError(f"{source.name} takes grey images, and only colour ones can be trained.")
    try:
        config, network = _for_our_crops(*to_pytorch(source, model), model.layout)
    except Exception as error:  # onnx, onnx2torch and PyTorch each refuse in their own way
        raise MuskoxError(f"{source.name} cannot be trained: {first_line(error)}.") from error
    if classifies:  # hardening finds its own centre, and its stored runs began without one
        _guess_centre(network)
    settings = {"name": embedder.NAME, "config": config, "pretrained": False, "head": "linear"}
    plain = {"mean": [0], "std": [1], "small_stem": False, "widths": [16, 32, 120, 80]}
    plain |= {"enlarge": 1, "patch": 1, "stages": 4}
    resolved = ResolvedModel.model_validate(settings | plain)
    card = ModelCard(model=resolved, input_shape=_SHAPE, classes=[UNLABELLED], rounds=0)
    tensor_files.write(path, Classifier(network, _SHAPE, card.classes).state_dict(), card)
    return path


def _refuse_classifier(run: Path) -> None:
    if (card := RunFolder.existing(run).card()).classes == [UNLABELLED]:
        return
    remedy = "Give its file from `muskox export`."
    if card.model.name == embedder.NAME:  # whose export has operations that cannot be trained
        remedy = (
            "Give the face model that it began from. To train it further, give it as model.start "
            "to `muskox train face-classifier`."
        )
    raise MuskoxError(f"{run} is a classifier's run. {remedy}")


@torch.no_grad()
def _guess_centre(network: embedder.Embedder) -> None:
    """Random blobs have most of what all faces' embeddings share, and need nobody's photo."""
    coarse = torch.rand(16, 3, 8, 8, generator=rng.generator(0, "centre"))
    blobs = functional.interpolate(coarse, _SHAPE[1:], mode="bilinear")
    network.centre.copy_(network.tuned(blobs).mean(0))


def to_pytorch(source: ModelFile, model: FaceModel) -> tuple[embedder.Config, embedder.Embedder]:
    """The model in PyTorch, for crops in its own layout, checked against ONNX Runtime."""
    graph = wrapping.unwrap(onnx.load_from_string(source.content)).graph
    outputs = [each.name for each in graph.output]  # a muskox export gives its features second
    description, values = describe(graph, "features" if "features" in outputs else outputs[0])
    card, side = model.card, model.input_shape[1]
    x = torch.rand(2, 3, side, side, generator=rng.generator(0, "harden"))
    expected = torch.from_numpy(model.run(x.numpy())[1])
    config = embedder.Config.model_validate(
        {
            "graph": description,
            "side": side,
            "window": (0, 0, 1),
            "is_bgr": card.colours == "BGR",
            "is_channels_last": model.is_channels_last,
            "mean": [value / 255 for value in card.mean or ()],
            "std": [value / 255 for value in card.std or ()],
            "features": expected.shape[1],
        }
    )
    (network := embedder.Embedder(config)).load_values(values)
    to_torch.check_outputs(network.tuned(x), expected)
    return config, network


def _for_our_crops(
    config: embedder.Config, published: embedder.Embedder, layout: alignment.CropLayout
) -> tuple[str, embedder.Embedder]:
    config = config.model_copy(update={"window": _window(layout)})
    if len(text := config.model_dump_json(exclude_defaults=True)) > MOST_CONFIG:
        raise ValueError(f"its graph takes over {MOST_CONFIG:,} characters to describe")
    (network := embedder.Embedder(config)).load_state_dict(published.state_dict())
    return text, network


def _window(layout: alignment.CropLayout) -> tuple[float, float, float]:
    """Where the model's crop lies in ours, so that one folder of crops serves every model."""
    step, origin = np.polyfit(np.array(layout.landmarks), alignment.LANDMARKS, 1) / alignment.SIDE
    if abs(np.angle(step, deg=True)) > 2:
        raise ValueError("its card's landmarks are tilted")
    left, top, side = (
        round(float(v), 5) for v in (origin.real, origin.imag, abs(step) * layout.side)
    )
    return left, top, side
