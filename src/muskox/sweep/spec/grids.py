"""Reading the settings and the `[grid]` of a sweep file."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from muskox.config import keys, names, recipes
from muskox.config.values import Whole, letters, one_of, validated
from muskox.errors import MuskoxError
from muskox.files import last_part
from muskox.sweep.spec.study import MAX_RUNS, PRESET, Axis, Choice, join_choices

NamedAxes = dict[str, dict[str, keys.Flat]]  # an axis, a label, and the settings that it stands for
PATHS = (PRESET, *keys.PATHS)
_MAX_LABEL = 100


def require_table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise MuskoxError(f"{what} must be a table of KEY = VALUE lines, not {value!r}.")
    return dict(value)


def read_settings(values: Mapping[str, Any], folder: Path) -> keys.Flat:
    """As in a recipe, paths are relative to the file."""
    if {"seed", "seeds"} & {letters(key) for key in values}:
        raise MuskoxError("Every row runs with the same seeds. Put seeds = [0, 1, 2] at the top.")
    flat = normalise({key: value for key, value in values.items() if key != PRESET})
    if PRESET in values:
        preset = str(values[PRESET])
        is_file = preset.lower().endswith(".toml")
        path = str(folder.absolute() / Path(preset).expanduser()) if is_file else None
        flat[PRESET] = path or recipes.preset_name(preset)
    return recipes.anchor_paths(flat, folder)


def normalise(values: Mapping[str, Any]) -> keys.Flat:
    """Checks settings, and gives each value in one spelling, so that they can be compared."""
    flat = keys.flatten(values)
    if any("\0" in value for value in flat.values() if isinstance(value, str)):
        raise MuskoxError("A setting holds a NUL character. Remove it.")
    names.refuse_own(built := keys.build(flat), "a sweep")
    names.refuse_unknown(built)
    return keys.to_given(built)


def read_named_axes(values: Any, folder: Path) -> NamedAxes:
    axes = require_table(values, "axes")
    return {name: _read_named_axis(name, choices, folder) for name, choices in axes.items()}


def _read_named_axis(name: str, choices: Any, folder: Path) -> dict[str, keys.Flat]:
    return {
        make_label(choice): read_settings(require_table(own, f"{name}'s choice '{choice}'"), folder)
        for choice, own in require_table(choices, f"The axis '{name}'").items()
    }


def read_axes(grid: Any, named: NamedAxes, folder: Path) -> tuple[Axis, ...]:
    found = tuple(_read_axes(require_table(grid, "grid"), named, folder))
    every = [letters(name) for axis in found for name in axis.names]
    if twice := [name for name in every if every.count(name) > 1]:
        raise MuskoxError(f"The grid has '{twice[0]}' twice. Keep one.")
    return found


def _read_axes(grid: dict[str, Any], named: NamedAxes, folder: Path) -> Iterator[Axis]:
    for key, value in grid.items():
        if not isinstance(value, Mapping):
            yield _read_axis(key, value, named, folder)
        elif "options" not in value and all(isinstance(each, Mapping) for each in value.values()):
            yield _read_axis(key, list(value), read_named_axes({key: value}, folder), folder)
        else:  # TOML reads objective.name = [...] as a table
            dotted = {f"{key}.{inner}": each for inner, each in value.items()}
            yield from _read_axes(dotted, {}, folder)


def _read_axis(key: str, values: Any, named: NamedAxes, folder: Path) -> Axis:
    columns = tuple(name.strip() for name in key.split(","))
    if not isinstance(values, list) or not values:
        raise MuskoxError(f"In the grid, {key} needs a list of values, such as {key} = [1, 2].")
    if len(values) > MAX_RUNS:
        raise MuskoxError(f"In the grid, {key} is past the limit of {MAX_RUNS:,} values.")
    choices = {}
    for value in values:
        parts = value if len(columns) > 1 else [value]
        if not isinstance(parts, list) or len(parts) != len(columns):
            raise MuskoxError(
                f"Each entry of '{key}' needs {len(columns)} values, unlike {value!r}."
            )
        choice = join_choices(
            [_read_choice(*each, named, folder) for each in zip(columns, parts, strict=True)]
        )
        if choice.labels in choices:
            raise MuskoxError(
                f"In the grid, {key} has '{', '.join(choice.labels)}' twice. Remove one, or give "
                "each choice a name of its own in a table such as [grid.Data]."
            )
        choices[choice.labels] = choice
    return Axis(columns, tuple(choices.values()))


def _read_choice(name: str, value: Any, named: NamedAxes, folder: Path) -> Choice:
    if name not in named:
        changes = read_settings({name: value}, folder)
        is_path = any(key in PATHS for key in changes)
        return Choice((make_label(last_part(str(value)) if is_path else value),), changes)
    if (chosen := make_label(value)) not in named[name]:
        chosen = one_of(*named[name])(chosen)
    return Choice((chosen,), named[name][chosen])


def make_label(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(make_label, value)) or "none"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > _MAX_LABEL:
        raise MuskoxError(f"'{text[:30]}...' is past the limit of {_MAX_LABEL} characters.")
    return text


def parse_seeds(value: Any) -> tuple[int, ...]:
    """A count, a list, or text such as 3, 10-12 or 0,5,7."""
    seed = partial(validated, Annotated[Whole, Field(ge=0, lt=2**63)])
    count = partial(validated, Annotated[Whole, Field(ge=1, le=MAX_RUNS)])
    try:
        if isinstance(value, str) and (span := re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", value)):
            first = seed(span[1])
            return tuple(range(first, first + count(seed(span[2]) - first + 1)))
        if isinstance(value, str) and "," in value:
            value = [part for part in value.strip("[] ").split(",") if part.strip()]
        if isinstance(value, list) and value:
            return tuple(dict.fromkeys(map(seed, value)))
        return tuple(range(count(value)))
    except MuskoxError:
        raise MuskoxError(
            f"seeds is {value!r}. Give a count from 1 to {MAX_RUNS:,}, a range such as 10-12, or "
            "a list such as 0,5,7."
        ) from None
