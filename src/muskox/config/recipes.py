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
from muskox.config import keys, names, options
from muskox.config.settings import Section, Settings
from muskox.config.toml_file import read_toml
from muskox.config.values import AUTO, ON_THE_HUB, letters, number, one_of, show_radius
from muskox.errors import MuskoxError

_FIRST_SETS = ("sample", "mnist", "fashion-mnist", "cifar10")
MEDMNIST = tuple(
    f"{kind}mnist"
    for kind in "blood breast derma oct organa organc organs path pneumonia retina tissue".split()  # noqa: SIM905
)
DATA_SETS = (*_FIRST_SETS, "cifar100", "svhn", "emnist", *MEDMNIST)
NO_DATA = "none"  # a preset that leaves the data to the user, or arrays passed from Python
PHOTOS = "photos"  # the preset that photos and scans get unasked
_OF_THE_NETWORK = {"model.name", "model.start"}
_PRESETS = Path(__file__).parent / "presets"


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
    name = {letters(name): name for name in DATA_SETS}.get(letters(source))
    return name if name in (None, *_FIRST_SETS) or not (folder / source).exists() else None


def read(
    recipe: str | PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Recipe:
    """A preset or a settings file, with changes. Its plug-ins count as named by the user."""
    given = anchor_paths(keys.flatten(overrides or {}), Path())
    preset, in_file = (None, {}) if recipe is None else _preset_and_file(recipe)
    base = _read_file(_PRESETS / f"{preset}.toml")[1] if preset else {}
    names.refuse_unknown(settings := keys.build(overlay(overlay(base, in_file), given)))
    if recipe is not None:
        from_file = keys.build({key: value for key, value in in_file.items() if key not in given})
        refuse_code_of_a_run(Path(recipe).expanduser(), from_file)
    flat = keys.table(settings)
    return Recipe(settings, {key: flat[key] for key in in_file | given}, preset)


def load(
    recipe: str | PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Settings:
    return read(recipe, overrides).settings


def fill_from(preset: keys.Flat, settings: Settings) -> Settings:
    """The preset's values, for the settings that were left out or left on `auto`."""
    base, given = {k: v for k, v in preset.items() if k != "data.source"}, keys.to_given(settings)
    return keys.build(given | {k: v for k, v in base.items() if given.get(k, AUTO) == AUTO})


def overlay(recipe: keys.Flat, changes: keys.Flat) -> keys.Flat:
    """A head on unit features goes with its recipe's network, and so does a cut within a stage."""
    is_other = any(recipe.get(k) != changes[k] for k in changes.keys() & _OF_THE_NETWORK)
    plain: keys.Flat = (
        {"model.head": AUTO} if is_other and recipe.get("model.head") == "unit" else {}
    )
    if is_other and recipe.get("model.blocks"):
        plain |= {"model.stages": AUTO, "model.blocks": 0}
    return recipe | plain | changes


def refuse_code_of_a_run(recipe: Path, settings: Settings) -> None:
    if recipe.name == "config.toml" and recipe.with_name("run.json").exists():
        for key, name in names.list_plugins(settings):
            if names.is_path(name) and name not in names.permitted.get():
                raise MuskoxError(
                    f"{recipe} names the plug-in {name}, and muskox runs no code because a run "
                    f"folder says so. If you trust it, train with --set {key}={name}, or copy the "
                    "file out of the run folder."
                )


def parse_assignments(texts: Iterable[str]) -> keys.Flat:
    """Reads `--set KEY=VALUE` arguments. Where a key comes twice, the last one holds."""
    flat: keys.Flat = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise MuskoxError(f"--set takes KEY=VALUE, such as rounds=10, not '{text}'.")
        (key,) = keys.flatten({key: value})
        flat[key] = (
            options.parse_value(value) if keys.is_option(key) else value.strip().strip("'\"")
        )
    return flat


def _preset_and_file(recipe: str | PathLike[str]) -> tuple[str | None, keys.Flat]:
    path = Path(recipe).expanduser()
    if path.suffix.lower() == ".toml" or path.is_file():
        return _read_file(path)
    if path.is_dir() and letters(str(recipe)) not in map(letters, presets()):
        raise MuskoxError(f"'{recipe}' is a folder. To train on it, use --data {recipe}.")
    return preset_name(recipe), {}


def _read_file(path: Path) -> tuple[str | None, keys.Flat]:
    values = migrations.settings(read_toml(path))
    preset = preset_name(values.pop("preset")) if "preset" in values else None
    try:
        flat = anchor_paths(keys.flatten(values), path.parent)
        names.refuse_unknown(keys.build(flat))
    except MuskoxError as error:
        raise MuskoxError(f"In {path}: {error}") from None
    return preset, flat


def anchor_paths(flat: keys.Flat, folder: Path) -> keys.Flat:
    """Makes paths absolute, so that the run folder means the same from anywhere."""
    for key in keys.PATHS:
        if re.search(r"[\0\b\t\n\f\r]", str(flat.get(key))):
            raise MuskoxError(
                f"{key} is {flat[key]!r}, which holds a control character. In TOML, a backslash in "
                "double quotes starts an escape, so put a Windows path in single quotes."
            )
    source, surrogate = flat.get("data.source"), flat.get("evaluation.surrogate")
    if isinstance(source, str | PathLike) and source != NO_DATA:
        if source == "":
            raise MuskoxError("data.source is empty. Give a name, a folder or an .npz file.")
        name = data_set_name(source, folder) if isinstance(source, str) else None
        flat["data.source"] = name or str((folder / Path(source).expanduser()).resolve())
    if isinstance(table := flat.get("data.labels"), str | PathLike):
        word = str(table).strip().lower()
        path = (folder / Path(table).expanduser()).resolve()
        flat["data.labels"] = word if word in {AUTO, "none"} else str(path)
    if isinstance(surrogate, str | PathLike):
        run = folder / Path(surrogate).expanduser()
        flat["evaluation.surrogate"] = str(
            run.resolve() if surrogate and run.is_dir() else surrogate
        )
    start = flat.get("model.start")
    if isinstance(start, str | PathLike) and start != "none" and ON_THE_HUB not in str(start):
        path = folder / Path(start).expanduser()
        # In Hugging Face's cache a file is a link, whose target has no suffix and no neighbours.
        flat["model.start"] = str(
            path.parent.resolve() / path.name if path.is_file() else path.resolve()
        )
    return flat


def to_toml(settings: Settings, title: str = "The settings of this run") -> str:
    lines = [f"# {title}", *_entries(settings)]
    for name, section in settings:
        if isinstance(section, Section):
            lines += ["", f"[{name}]", *_entries(section)]
            if own := getattr(section, "options", None):
                lines += ["", tomli_w.dumps({name: {"options": own}}).strip()]
    return "\n".join(lines) + "\n"


def _entries(section: Section) -> Iterator[str]:
    for name, value in section:
        if name == "options" or isinstance(value, Section):
            continue
        if isinstance(value, list):
            entry = f"{name} = {json.dumps(value, ensure_ascii=False)}"
        else:
            if name in {"eps", "step"} and isinstance(value, float):
                fraction = show_radius(value)
                value = fraction if "/" in fraction and number(fraction) == value else value
            entry = tomli_w.dumps({name: value}).strip()
        field = _descriptions(type(section)).get(name, "An option of a built-in method.")
        yield f"{entry:<27} # {field}"


def _descriptions(kind: type[Section]) -> dict[str, str | None]:
    """A resolved section narrows the types of its base, where the descriptions are."""
    bases = (base for base in kind.__mro__ if issubclass(base, Section))
    return {
        k: v.description for base in bases for k, v in base.model_fields.items() if v.description
    }
