"""Settings as a flat table of dotted keys, which is how people type them and files store them.

The rest of the code reads typed attributes.
"""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache, reduce
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from muskox.config.resolved import Resolved
from muskox.config.settings import Section, Settings
from muskox.config.values import reason
from muskox.errors import MuskoxError, some, suggestion

Flat = dict[str, Any]
PATHS = ("data.source", "data.labels", "model.start", "evaluation.surrogate")  # they may hold one
_WITH_OPTIONS = ("model", "objective", "attack", "server", "evaluation")
_WITH_METHODS = ("objective", "attack", "server")
# These change no weight beyond its last bits. The data is known by its content, not by its path.
_FREE = ("device", "backend", "workers", *PATHS[:2], "evaluation.", "report.")
S = TypeVar("S", bound=Settings)


@cache
def fields() -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, field in Settings.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            found |= {f"{name}.{key}": inner for key, inner in kind.model_fields.items()}
            found.pop(f"{name}.options", None)
        else:
            found[name] = field
    return found


@cache
def defaults() -> Flat:
    return {key: field.default for key, field in fields().items()}


def select_binding(flat: Mapping[str, Any]) -> Flat:
    """Less the settings that say how a run is carried out, scored and reported."""
    return {key: value for key, value in flat.items() if not key.startswith(_FREE)}


def is_short_option(key: str) -> bool:
    """By its form. Only `methods.registry` knows whether a built-in method has it."""
    section, _, name = key.partition(".")
    is_free = key not in fields() and name != "options"
    return section in _WITH_METHODS and name.isidentifier() and is_free


def is_option(key: str) -> bool:
    section, _, name = key.partition(".options.")
    return section in _WITH_OPTIONS and name.isidentifier()


def flatten(values: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for typed, value in values.items():
        key = _spelt(prefix + str(typed).strip())
        is_section = (not prefix and key not in fields()) or key.endswith(".options")
        if isinstance(value, Mapping) and is_section:
            entries = {key: value} if is_option(key) else flatten(value, f"{key}.")
        elif key in fields() or is_option(key) or is_short_option(key):
            entries = {key: value}
        else:
            raise MuskoxError(describe_unknown(key))
        if twice := entries.keys() & flat.keys():
            raise MuskoxError(f"The setting '{min(twice)}' is given twice. Keep one.")
        flat |= entries
    return flat


def _spelt(typed: str) -> str:
    """An option is a name in Python, so it keeps its capitals."""
    parts = typed.replace("-", "_").split(".", 2)
    return ".".join([*map(str.lower, parts[:2]), *parts[2:]])


def describe_unknown(key: str, short_options: Iterable[str] = ()) -> str:
    choices = [*fields(), *short_options]
    section, _, rest = key.partition(".")
    if section in _WITH_OPTIONS and rest.partition(".")[0] == "options":
        return f"'{key}' names no option. Write it as {section}.options.NAME."
    if inside := [known for known in choices if known.startswith(f"{key}.")]:
        return f"'{key}' is a section. Set one of its keys: {some(inside, 12)}."
    # A key in the wrong section is commoner than a wrong spelling.
    last = key.rpartition(".")[2]
    if elsewhere := [known for known in choices if known.rpartition(".")[2] == last]:
        elsewhere = get_close_matches(key, elsewhere, n=1, cutoff=0.9) or elsewhere
        if last in _USUAL_NAMES:
            elsewhere.insert(0, _USUAL_NAMES[last])
        hint = "Did you mean " + " or ".join(f"'{known}'" for known in elsewhere) + "?"
    else:
        hint = suggestion(_USUAL_NAMES.get(last, key), choices)
    if section in _WITH_OPTIONS:
        hint += f" A plug-in's option is set as {section}.options.{last}."
    return f"There is no setting '{key}'. {hint}"


_USUAL_NAMES = {
    "learning_rate": "training.lr",
    "epsilon": "attack.eps",
    "batch": "training.batch_size",
}


def build(flat: Mapping[str, Any]) -> Settings:
    return _built(Settings, flat)


def to_resolved(settings: Settings) -> Resolved:
    """From settings that have no `auto` left."""
    return _built(Resolved, table(settings))


def _built(kind: type[S], flat: Mapping[str, Any]) -> S:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        reduce(lambda inner, section: inner.setdefault(section, {}), sections, nested)[name] = value
    try:
        return kind.model_validate(nested)
    except ValidationError as invalid:
        first, *rest = map(str, invalid.errors()[0]["loc"])
        key = first if first in fields() else ".".join([first, *rest[:1]])
        raise MuskoxError(f"{key}: {reason(invalid)}") from None


def table(settings: Settings) -> Flat:
    return flatten(settings.model_dump())


def apply_changes(settings: S, changes: Mapping[str, Any]) -> S:
    """With changes as a person types them. Code that knows its keys uses `settings.replace`."""
    return _built(type(settings), table(build(table(settings) | flatten(changes))))


def normalise(values: Mapping[str, Any]) -> Flat:
    """Checks settings, and gives each value in one spelling, so that they can be compared."""
    flat = flatten(values)
    full = table(build(flat))
    return {key: full[key] for key in flat}


def to_given(settings: Settings) -> Flat:
    """What was set, and not left to its default."""
    return flatten(settings.model_dump(exclude_unset=True))
