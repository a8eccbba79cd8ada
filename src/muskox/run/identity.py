"""What makes two commands the same run, so that one may resume the other."""

import hashlib
import json
from pathlib import Path
from typing import Any

from torch import nn

from muskox.config import keys
from muskox.config.settings import Settings
from muskox.data.images import Source
from muskox.errors import MuskoxError, some
from muskox.store import Json

# These may change between two sittings. The data is known by its content, not by its path.
_FREE = ("rounds", "device", "workers", "data.source", "evaluation.", "report.")


def _binding(flat: keys.Flat) -> keys.Flat:
    return {key: value for key, value in flat.items() if not key.startswith(_FREE)}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def own_code(model: nn.Module | None, objective: object) -> Json:
    """The user's model and objective, as far as they can be told apart from others."""
    found: Json = {}
    if model is not None:
        shapes = {name: list(value.shape) for name, value in model.state_dict().items()}
        found["model"] = f"{type(model).__name__} {digest([_layers(model), shapes])[:12]}"
    if objective is not None:
        found["objective"] = getattr(objective, "__name__", type(objective).__name__)
    return found


def _layers(model: nn.Module) -> list[str]:
    return [f"{type(layer).__name__}({layer.extra_repr()})" for layer in model.modules()]


def default_folder(label: str, settings: Settings, own: Json, arrays: Source | None) -> Path:
    """The same command finds the same folder again, and another command gets its own."""
    given = {
        k: v for k, v in _binding(keys.table(settings)).items() if v != keys.fields()[k].default
    }
    data = settings.data.source
    if arrays is not None:
        survey = arrays.survey()
        data = arrays.load(survey.channels, survey.size).fingerprint()
    return Path("runs") / f"{label}-{digest([given, data, own])[:6]}"


def refuse_other_run(path: Path, earlier: Json, now: Json) -> None:
    before, after = (_binding(keys.table(keys.build(r["settings"]))) for r in (earlier, now))
    differences = [
        f"{key} is {before[key]} there and {after[key]} here"
        for key in after
        if before[key] != after[key]
    ]
    if earlier["data"]["fingerprint"] != now["data"]["fingerprint"] and all(
        before[key] == after[key] for key in ("image_size", "data.channels")
    ):
        differences.insert(0, f"the data differs ({_data(earlier)} there, {_data(now)} here)")
    for kind in ("model", "objective"):
        there, here = earlier["own"].get(kind), now["own"].get(kind)
        if there and here and there != here:
            differences.append(f"the {kind} is {there} there and {here} here")
    if differences:
        raise MuskoxError(
            f"{path} holds a different run: {some(differences, 6)}. Nothing was changed. Choose "
            "another --out, or give the same settings and data to resume it."
        )


def _data(record: Json) -> str:
    data = record["data"]
    return f"{data['images']:,} images with fingerprint {data['fingerprint'][:8]}"
