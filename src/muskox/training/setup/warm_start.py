"""`model.start`: beginning from another run's weights, or from a file."""

import re
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from muskox.data import class_names
from muskox.errors import MuskoxError, some
from muskox.models.classifier import Classifier
from muskox.state import Tensors
from muskox.store import tensor_files
from muskox.store.records import ModelCard
from muskox.store.run_folder import RunFolder


@dataclass(frozen=True)
class Start:
    weights: Tensors
    card: ModelCard | None  # None for weights that no run of ours wrote
    file: str | None = None  # of those


def read(path: str) -> Start | None:
    if path == "none":
        return None
    if not Path(path).is_file():
        return Start(*RunFolder.existing(path).model())
    try:
        with safe_open(path, "pt") as file:
            is_ours = "muskox" in (file.metadata() or {})
        return (
            Start(*tensor_files.read(Path(path), ModelCard))
            if is_ours
            else Start(load_file(path), None, path)
        )
    except (OSError, SafetensorError):
        raise MuskoxError(
            f"model.start: {path} is not a safetensors file. muskox unpickles nothing, so convert "
            "a .pt or .pth file with safetensors.torch.save_file(torch.load(...), ...)."
        ) from None


def load_into(model: Classifier, start: Start) -> None:
    """Classes are matched by name. One that the start lacks keeps its fresh last layer."""
    given = start.weights if start.card else {_ours(k): v for k, v in start.weights.items()}
    head = {id(tensor) for tensor in model.head.parameters()}
    last = {name for name, tensor in model.named_parameters() if id(tensor) in head}
    places = class_names.positions(model.class_names, start.card.classes if start.card else [])
    misfits = []
    for name, tensor in model.state_dict().items():
        # A bare file names no classes, so its last layer is taken if it has as many.
        by_class = name in last and start.card is not None and len(tensor) == len(places)
        theirs = given.get(name)
        if theirs is None or theirs.shape[by_class:] != tensor.shape[by_class:]:
            misfits.append(name)
        elif not by_class:
            tensor.copy_(theirs)
        else:
            for row, place in enumerate(places):
                if place >= 0:
                    tensor[row] = theirs[place]
    # The start may have had another kind of last layer.
    if body := [name for name in misfits if not name.startswith(f"network.{model.last_block}.")]:
        remedy = (
            "Leave model.* and image_size on auto, so that they follow that run."
            if start.card
            else "Set model.name to the model that the file is for."
        )
        raise MuskoxError(
            f"The weights of model.start do not fit this model ({some(body, 3)}). {remedy}"
        )


def _ours(name: str) -> str:
    """DataParallel and torch.compile each put a word of their own in front."""
    return "network." + re.sub(r"^(?:(?:module|_orig_mod|network)\.)+", "", name)
