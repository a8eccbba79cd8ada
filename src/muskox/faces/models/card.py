"""A face model's card: the TOML file beside it, which says how to feed it and what it scores."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError

from muskox import files, migrations
from muskox.config.toml_file import read_toml
from muskox.errors import MuskoxError, suggestion
from muskox.faces.detection import alignment
from muskox.faces.matching.stranger_scores import StrangerScores

FORMAT = 1


def _per_channel(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value] * 3


_Point = tuple[FiniteFloat, FiniteFloat]
_Divisor = Annotated[FiniteFloat, Field(gt=0)]
_Means = Annotated[tuple[FiniteFloat, FiniteFloat, FiniteFloat], BeforeValidator(_per_channel)]


class Card(BaseModel, extra="forbid", frozen=True):
    format: int = FORMAT
    size: Annotated[int, Field(ge=16, le=1024)] | None = None
    landmarks: tuple[_Point, _Point, _Point, _Point, _Point] | None = None
    colours: Annotated[Literal["RGB", "BGR"], BeforeValidator(lambda v: str(v).upper())] = "RGB"
    mean: _Means | None = None
    std: Annotated[tuple[_Divisor, _Divisor, _Divisor], BeforeValidator(_per_channel)] | None = None
    strangers: StrangerScores | None = None
    measured_with: str | None = None  # the fingerprint of the model that gave those scores

    def layout(self, side: int) -> alignment.CropLayout:
        if self.landmarks is None:
            return alignment.CropLayout(side, tuple(alignment.LANDMARKS * side / alignment.SIDE))
        return alignment.CropLayout(side, tuple(complex(*point) for point in self.landmarks))


def card_path(model: Path) -> Path:
    """A plain NAME.toml may well be the recipe that trained it."""
    return model.with_suffix(".card.toml")


def read(path: Path) -> Card:
    values = migrations.face_card(read_toml(path))
    if isinstance(version := values.get("format"), int):
        files.refuse_newer(path, version, FORMAT)
    if unknown := sorted(values.keys() - Card.model_fields.keys()):
        hint = suggestion(unknown[0], Card.model_fields)
        raise MuskoxError(f"In {path}: a card has no '{unknown[0]}'. {hint}")
    try:
        card = Card.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = ".".join(part for part in error["loc"] if isinstance(part, str))
        raise MuskoxError(f"In {path}: {where}: {error['msg']}.") from None
    if card.landmarks and np.ptp(card.landmarks, axis=0).min() < 2:
        raise MuskoxError(f"In {path}: give the landmarks in pixels of the crop, as [x, y].")
    return card
