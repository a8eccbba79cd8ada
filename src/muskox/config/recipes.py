"""Reading settings from presets, TOML files and `--set`, and writing them back as TOML."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w

from muskox import migrations
from muskox.config import keys, names
from muskox.config.options import parse_value
from muskox.config.settings import Section, Settings
from muskox.config.toml_file import read_toml
from muskox.config.values import AUTO, ON_THE_HUB, letters, number, one_of, show_radius
from muskox.errors import MuskoxError

_FIRST_SETS = ("sample", "mnist", "fashion-mnist", "cifar10")
_MEDICAL = "blood breast derma oct organa organc organs path pneumonia retina tissue"
MEDMNIST = tuple(f"{kind}mnist" for kind in _MEDICAL.split())
DATA_SETS = (*_FIRST_SETS, "cifar100", "svhn", "emnist", *MEDMNIST)
NO_DATA = "none"  # a preset that leaves the data to the user, or arrays passed from Python
PHOTOS = "photos"  # the preset that photos and scans get unasked
_OF_THE_NETWORK = {"model.name", "model.start"}
_PRESETS = Path(__file__).parent / "presets"
_BY_LETTERS = {letters(name): name for name in DATA_SETS}

Named = str | PathLike[str] | None  # a preset, a settings file, or the defaults


@dataclass(frozen=True)
class Recipe:
    """What a command asks for. A resume checks the `typed` settings alone."""

    settings: Settings
    typed: keys.Flat  # as flags, in a settings file or in Python, and not by a preset
    preset: str | None = None
    # A sweep has put the preset for photos into its rows. A stored one may leave this to the run.
    for_colour: keys.Flat | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> "Recipe":
        return cls(settings, keys.to_given(settings))


def presets() -> dict[str, str]:
    """Each preset's name, with the comment that opens its file."""
    return {
        path.stem: path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(_PRESETS.glob("*.toml"))
    }


def preset_name(typed: object) -> str:
    try:
        return one_of(*presets())(typed)
    except MuskoxError as error:
        raise MuskoxError(f"The preset {error}") from None


def data_set_name(source: str, folder: Path = Path()) -> str | None:
    """A path in `folder` goes before a name, other than the four commonest."""
    name = _BY_LETTERS.get(letters(source))
    return name if name in (None, *_FIRST_SETS) or not (folder / source).exists() else None


def read(recipe: Named = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A preset or a settings file, with changes. Its plug-ins count as named by the user."""
    given = anchor_paths(keys.flatten(overrides or {}), Path())
    path = Path(recipe or "").expanduser()
    if path.suffix.lower() == ".toml" or path.is_file():
        preset, in_file = _read_file(path)
        refuse_code_of_a_run(path, {k: v for k, v in in_file.items() if k not in given})
    elif recipe and path.is_dir() and letters(str(recipe)) not in map(letters, presets()):
        raise MuskoxError(f"'{recipe}' is a folder. To train on it, use --data {recipe}.")
    else:
        preset, in_file = None if recipe is None else preset_name(recipe), {}
    base = _read_file(_PRESETS / f"{preset}.toml")[1] if preset else {}
    names.refuse_unknown(settings := keys.build(overlay(overlay(base, in_file), given)))
    flat = keys.table(settings)
    return Recipe(settings, {key: flat[key] for key in in_file | given}, preset)


def load(recipe: Named = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    return read(recipe, overrides).settings


def _read_file(path: Path) -> tuple[str | None, keys.Flat]:
    values = migrations.settings(read_toml(path))
    preset = preset_name(values.pop("preset")) if "preset" in values else None
    try:
        flat = anchor_paths(keys.flatten(values), path.parent)
        names.refuse_unknown(keys.build(flat))
    except MuskoxError as error:
        raise MuskoxError(f"In {path}: {error}") from None
    return preset, flat


def fill_from(preset: keys.Flat, settings: Settings) -> Settings:
    """The preset's values, for the settings that were left out or left on `auto`."""
    base, given = {k: v for k, v in preset.items() if k != "data.source"}, keys.to_given(settings)
    return keys.build(given | {k: v for k, v in base.items() if given.get(k, AUTO) == AUTO})


def overlay(recipe: keys.Flat, changes: keys.Flat) -> keys.Flat:
    """A head on unit features goes with its recipe's network, and so does a cut within a stage."""
    is_other = any(recipe.get(k) != changes[k] for k in changes.keys() & _OF_THE_NETWORK)
    if is_other and recipe.get("model.head") == "unit":
        recipe = recipe | {"model.head": AUTO}
    if is_other and recipe.get("model.blocks"):
        recipe = recipe | {"model.stages": AUTO, "model.blocks": 0}
    return recipe | changes


def refuse_code_of_a_run(recipe: Path, flat: keys.Flat) -> None:
    if recipe.name == "config.toml" and recipe.with_name("run.json").exists():
        for key, name in names.list_plugins(keys.build(flat)):
            if names.is_path(name) and name not in names.permitted.get():
                raise MuskoxError(
                    f"{recipe} names the plug-in {name}, and muskox runs no code because a run "
                    f"folder says so. If you trust it, train with --set {key}={name}, or copy the "
                    "file out of the run folder."
                )


def parse_assignments(texts: Iterable[str]) -> keys.Flat:
    """Reads `--set KEY=VALUE` arguments. Where a key comes twice, the last one holds."""
    flat: keys.Flat = {}
    for typed, equals, value in (text.partition("=") for text in texts):
        if not equals:
            raise MuskoxError(f"--set takes KEY=VALUE, such as rounds=10, not '{typed}'.")
        (key,) = keys.flatten({typed: value})
        flat[key] = parse_value(value) if keys.is_option(key) else value.strip().strip("'\"")
    return flat


def anchor_paths(flat: keys.Flat, folder: Path) -> keys.Flat:
    """Makes paths absolute, so that the run folder means the same from anywhere."""
    given = (key for key in keys.PATHS if isinstance(flat.get(key), str | PathLike))
    return flat | {key: str(_anchor(key, flat[key], folder)) for key in given}


def _anchor(key: str, value: str | PathLike[str], folder: Path) -> object:
    if re.search(r"[\0\b\t\n\f\r]", text := str(value)):
        raise MuskoxError(
            f"{key} is {value!r}, which holds a control character. In TOML, a backslash in "
            "double quotes starts an escape, so put a Windows path in single quotes."
        )
    if key == "data.source" and not text:
        raise MuskoxError("data.source is empty. Give a name, a folder or an .npz file.")
    if key == "data.source" and isinstance(value, str) and (name := data_set_name(value, folder)):
        return name
    if key == "data.labels" and (word := text.strip().lower()) in {AUTO, "none"}:
        return word
    path = folder / Path(value).expanduser()
    if key == "evaluation.surrogate":
        return path.resolve() if text and path.is_dir() else value
    if value == "none" or (key == "model.start" and ON_THE_HUB in text):
        return value
    # In Hugging Face's cache a file is a link, whose target has no suffix and no neighbours.
    is_weights = key == "model.start" and path.is_file()
    return path.parent.resolve() / path.name if is_weights else path.resolve()


def to_toml(settings: Settings, title: str = "The settings of this run") -> str:
    lines = [f"# {title}", *_write_entries(settings, "")]
    for name, section in settings:
        if isinstance(section, Section):
            lines += ["", f"[{name}]", *_write_entries(section, f"{name}.")]
            if own := getattr(section, "options", None):
                lines += ["", tomli_w.dumps({name: {"options": own}}).strip()]
    return "\n".join(lines) + "\n"


def _write_entries(section: Section, prefix: str) -> Iterator[str]:
    for name, value in section:
        if name in {"eps", "step"} and isinstance(value, float) and "/" in show_radius(value):
            value = show_radius(value) if number(show_radius(value)) == value else value
        if isinstance(value, list):  # on one line, unlike tomli_w's
            entry = f"{name} = {json.dumps(value, ensure_ascii=False)}"
        elif isinstance(value, Section | dict):
            continue
        else:
            entry = tomli_w.dumps({name: value}).strip()
        field = keys.fields().get(prefix + name)
        yield f"{entry:<27} # {field.description if field else 'An option of a built-in method.'}"
