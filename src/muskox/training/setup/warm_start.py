"""`model.start`: beginning from another run's weights, or from a file."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from muskox.config.values import ON_THE_HUB
from muskox.data import class_names
from muskox.errors import MuskoxError, some
from muskox.models import weight_files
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
    folder: RunFolder | None = None  # of a run

    def find_adviser(self, name: str) -> Tensors:
        """The backbone of its adviser, if that is the one named."""
        is_same = self.card and self.card.model.adviser == name
        return self.folder.adviser()[0] if self.folder and is_same else {}


def read(path: str) -> Start | None:
    if path == "none":
        return None
    is_elsewhere = path.startswith(ON_THE_HUB)
    if not is_elsewhere and (not Path(path).exists() or Path(path, "run.json").exists()):
        return Start(*(folder := RunFolder.existing(path)).model(), folder=folder)
    file = weight_files.find(path)
    with suppress(OSError, SafetensorError), safe_open(file, "pt") as opened:
        if "muskox" in (opened.metadata() or {}):
            return Start(*tensor_files.read(file, ModelCard))
    return Start(weight_files.read(file), None, str(file))


def load_into(model: Classifier, start: Start) -> None:
    """Classes are matched by name. One that the start lacks keeps its fresh last layer."""
    given = start.weights
    if not start.card:
        given = {f"network.{name.removeprefix('network.')}": v for name, v in given.items()}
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
