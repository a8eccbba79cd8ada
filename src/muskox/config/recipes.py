"""Reading settings from presets, TOML files and `--set`, and writing them back as TOML."""

import json
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w

from muskox.config import keys, names, options
from muskox.config.settings import Settings
from muskox.config.toml_file import read_toml
from muskox.config.values import AUTO, letters, number, one_of, show_radius
from muskox.errors import MuskoxError

_FIRST_SETS = ("sample", "mnist", "fashion-mnist", "cifar10")
MEDMNIST = tuple(
    f"{kind}mnist"
    for kind in "blood breast derma oct organa organc organs path pneumonia retina tissue".split()  # noqa: SIM905
)
DATA_SETS = (*_FIRST_SETS, "cifar100", "svhn", "emnist", *MEDMNIST)
NO_DATA = "none"  # a preset that leaves the data to the user, or arrays passed from Python
_OF_THE_NETWORK = {"model.name", "model.start"}
_PRESETS = Path(__file__).parent / "presets"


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
    """A path in `folder` goes before the later names, as it did before they were names."""
    name = {letters(name): name for name in DATA_SETS}.get(letters(source))
    return name if name in (None, *_FIRST_SETS) or not (folder / source).exists() else None


def load(
    recipe: str | PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Settings:
    """The settings that a person gave. Their plug-ins count as named by that person."""
    given = anchored(keys.flatten(overrides or {}), Path())
    flat = {} if recipe is None else _read_recipe(recipe, given.get("edition"))
    settings = keys.build(overlaid(flat, given))
    names.refuse_unknown(table := keys.table(settings))
    if recipe is not None:
        unnamed = {key: value for key, value in table.items() if key not in given}
        refuse_code_of_a_run(Path(recipe).expanduser(), unnamed)
    return settings


def overlaid(recipe: keys.Flat, changes: keys.Flat) -> keys.Flat:
    """A head on unit features goes with its recipe's network, and replaces no other's layer."""
    is_other = any(recipe.get(k) != changes[k] for k in changes.keys() & _OF_THE_NETWORK)
    plain = {"model.head": AUTO} if is_other and recipe.get("model.head") == "unit" else {}
    return recipe | plain | changes


def refuse_code_of_a_run(recipe: Path, flat: keys.Flat) -> None:
    if recipe.name == "config.toml" and recipe.with_name("run.json").exists():
        for key, name in names.plugins_in(flat):
            if names.is_path(name) and name not in names.permitted.get():
                raise MuskoxError(
                    f"{recipe} names the plug-in {name}, and muskox runs no code because a run "
                    f"folder says so. If you trust it, train with --set {key}={name}, or copy the "
                    "file out of the run folder."
                )


def assignments(texts: Iterable[str]) -> keys.Flat:
    """Reads `--set KEY=VALUE` arguments. Where a key comes twice, the last one holds."""
    flat: keys.Flat = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise MuskoxError(f"--set takes KEY=VALUE, such as rounds=10, not '{text}'.")
        (key,) = keys.flatten({key: value})
        flat[key] = options.typed(value) if keys.is_option(key) else value.strip().strip("'\"")
    return flat


def _read_recipe(recipe: str | PathLike[str], edition: object) -> keys.Flat:
    path = Path(recipe).expanduser()
    if path.suffix.lower() != ".toml" and not path.is_file():
        if path.is_dir() and letters(str(recipe)) not in map(letters, presets()):
            raise MuskoxError(f"'{recipe}' is a folder. To train on it, use --data {recipe}.")
        path = _PRESETS / f"{preset_name(recipe)}.toml"
        asked = keys.build({"edition": edition or AUTO}).edition
        if (older := _PRESETS / f"edition-{asked}" / path.name).exists():
            path = older
    values = read_toml(path)
    edition = edition or values.get("edition")
    base = _read_recipe(preset_name(values.pop("preset")), edition) if "preset" in values else {}
    try:
        flat = anchored(keys.flatten(values), path.parent)
        names.refuse_unknown(keys.table(keys.build(flat)))
    except MuskoxError as error:
        raise MuskoxError(f"In {path}: {error}") from None
    return overlaid(base, flat)


def anchored(flat: keys.Flat, folder: Path) -> keys.Flat:
    """Makes paths absolute, so that the run folder means the same from anywhere."""
    for key in keys.PATHS:
        if "\0" in str(flat.get(key)):
            raise MuskoxError(f"{key} is {flat[key]!r}. A path cannot hold a null character.")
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
    if isinstance(start := flat.get("model.start"), str | PathLike) and start != "none":
        path = folder / Path(start).expanduser()
        # In Hugging Face's cache a file is a link, whose target has no suffix and no neighbours.
        flat["model.start"] = str(
            path.parent.resolve() / path.name if path.is_file() else path.resolve()
        )
    return flat


def to_toml(settings: Settings, title: str = "The settings of this run") -> str:
    lines, current = [f"# {title}"], ""
    for key, value in keys.table(settings).items():
        section, _, name = key.rpartition(".")
        if keys.is_option(key):  # each section's come last in it, and TOML writes their heading
            if section != current:
                current, owner = section, section.partition(".")[0]
                own = {owner: {"options": getattr(settings, owner).options}}
                lines += ["", tomli_w.dumps(own).strip()]
            continue
        if section != current:
            current = section
            lines += ["", f"[{section}]"]
        if isinstance(value, list):
            entry = f"{name} = {json.dumps(value, ensure_ascii=False)}"
        else:
            if name in {"eps", "step"} and isinstance(value, float):
                fraction = show_radius(value)
                value = fraction if "/" in fraction and number(fraction) == value else value
            entry = tomli_w.dumps({name: value}).strip()
        lines.append(f"{entry:<27} # {keys.fields()[key].description}")
    return "\n".join(lines) + "\n"
