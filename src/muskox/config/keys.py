"""Settings as a flat table of dotted keys, which is how they are merged and compared."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from muskox.config.settings import Section, Settings
from muskox.errors import MuskoxError, some, suggestion

Flat = dict[str, Any]
PATHS = ("data.source", "model.start", "evaluation.surrogate")  # those that may hold one


@cache
def fields() -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, field in Settings.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            found |= {f"{name}.{key}": inner for key, inner in kind.model_fields.items()}
        else:
            found[name] = field
    return found


def flatten(values: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for typed, value in values.items():
        key = prefix + str(typed).strip().lower().replace("-", "_")
        if isinstance(value, Mapping) and not prefix:
            entries = flatten(value, f"{key}.")
        elif key in fields():
            entries = {key: value}
        else:
            raise MuskoxError(_unknown(key))
        if twice := entries.keys() & flat.keys():
            raise MuskoxError(f"The setting '{min(twice)}' is given twice. Keep one.")
        flat |= entries
    return flat


def _unknown(key: str) -> str:
    if inside := [known for known in fields() if known.startswith(f"{key}.")]:
        return f"'{key}' is a section. Set one of its keys: {some(inside, 12)}."
    # A key in the wrong section is commoner than a wrong spelling.
    last = key.rpartition(".")[2]
    if elsewhere := [known for known in fields() if known.rpartition(".")[2] == last]:
        hint = "Did you mean " + " or ".join(f"'{known}'" for known in elsewhere) + "?"
    else:
        hint = suggestion(_USUAL_NAMES.get(last, key), fields())
    return f"There is no setting '{key}'. {hint}"


_USUAL_NAMES = {
    "learning_rate": "training.lr",
    "epsilon": "attack.eps",
    "batch": "training.batch_size",
}


def build(flat: Mapping[str, Any]) -> Settings:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(map(str, error["loc"][:2]))
        reason = error.get("ctx", {}).get("error") or f"{error['msg']}, not {error['input']!r}."
        raise MuskoxError(f"{key}: {reason}") from None


def table(settings: Settings) -> Flat:
    return flatten(settings.model_dump())


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    return build(table(settings) | flatten(changes))
