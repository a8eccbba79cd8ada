"""A face model, ready to run. It needs no PyTorch, unless it is a run folder."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from muskox.errors import MuskoxError, first_line
from muskox.events import warn
from muskox.faces.detection import alignment
from muskox.faces.models import model_files
from muskox.faces.models.card import Card
from muskox.faces.models.model_files import ModelFile
from muskox.models.onnx.runtime import open_session
from muskox.serving import predictor
from muskox.serving.predictor import Floats, Predictor, open_model


@dataclass(frozen=True)
class FaceModel(Predictor):
    name: str
    layout: alignment.CropLayout
    card: Card  # with its size, mean and std filled in
    is_channels_last: bool = False


def open_face_model(typed: Path, threads: int) -> FaceModel:
    if model_files.is_run(typed):
        name = typed.expanduser().resolve().name
        return _from_muskox(open_model(typed, always_answer=True), name, Card())
    model = from_file(model_files.read(typed), threads)
    if model.card.measured_with in (None, model.fingerprint):
        return model
    warn(
        f"The scores in {model.name}'s card were measured with another model, so they are not "
        "used. Run `muskox faces measure` again."
    )
    return replace(model, card=model.card.model_copy(update={"strangers": None}))


def from_file(source: ModelFile, threads: int) -> FaceModel:
    remedy = "Give the model first, then the photos."
    session = open_session(source.content, threads, source.name, remedy)
    if exported := predictor.from_session(session, source.path or Path()):
        return _from_muskox(exported, source.name, source.card)
    return _from_card(session, source)


def _from_muskox(model: Predictor, name: str, card: Card) -> FaceModel:
    scaling = {"mean": (0.0,) * 3, "std": (255.0,) * 3, "colours": "RGB", "landmarks": None}
    card = card.model_copy(update=scaling)
    return FaceModel(**vars(model), name=name, layout=alignment.DEFAULT_LAYOUT, card=card)


def _from_card(session: Any, source: ModelFile) -> FaceModel:
    card, inputs = source.card, session.get_inputs()
    if card.mean is None or card.std is None:
        raise MuskoxError(
            f"{source.name} needs a card that says how its pixels are scaled from 0 to 255. Write "
            f"{Path(source.name).stem}.card.toml beside it, with lines such as mean = 127.5 and "
            "std = 127.5."
        )
    shape = inputs[0].shape if len(inputs) == 1 else []
    if len(shape) != 4 or 3 not in (shape[1], shape[3]):
        raise MuskoxError(
            f"{source.name} takes {[each.shape for each in inputs]}, and a face model takes one "
            "batch of colour images."
        )
    is_last = shape[1] != 3
    side = card.size or shape[2]
    if not isinstance(side, int):
        raise MuskoxError(f"{source.name} takes images of any size. Give its card a `size`.")
    mean, std = (np.array(each, np.float32)[:, None, None] for each in (card.mean, card.std))
    at_once = 1 if shape[0] == 1 else 8  # more would only take memory

    def run(x: Floats) -> tuple[Floats, Floats]:
        x = (255 * (x[:, ::-1] if card.colours == "BGR" else x) - mean) / std
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1) if is_last else x, np.float32)
        parts = np.split(x, range(at_once, len(x), at_once))
        outputs = np.concatenate([session.run(None, {inputs[0].name: p})[0] for p in parts])
        features = outputs.reshape(len(x), -1).astype(np.float32)
        return features, features

    try:
        run(np.zeros((2, 3, side, side), np.float32))
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise MuskoxError(
            f"{source.name} cannot run on a face of {side} pixels ({first_line(error)}). Check "
            "that it is a face embedder, and its card's `size`."
        ) from error
    layout = card.layout(side)
    # Galleries keep it, so it must never change for the same file and card.
    feeding = [side, [[p.real, p.imag] for p in map(complex, layout.landmarks)], card.colours]
    terms = repr([source.sha256, *feeding, card.mean, card.std])
    fingerprint = hashlib.sha256(terms.encode()).hexdigest()
    return FaceModel([], (3, side, side), fingerprint, run, source.name, layout, card, is_last)
