"""The names of methods: built in, installed under an entry point, or `module:attribute`."""

import ast
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from muskox.config.values import AUTO, letters
from muskox.errors import MuskoxError, suggestion

if TYPE_CHECKING:
    from muskox.config.settings import Settings

GROUP = "muskox.plugins"
OWN = "custom"  # how a run records a module or a loss that was passed as an object
SCORING = "evaluation.attacks"
# The plug-ins that the person at this machine has named.
permitted: ContextVar[frozenset[str]] = ContextVar("permitted", default=frozenset())

# Each file in these packages is a method, under the file's name.
PACKAGES = {
    "objective.name": "methods.objectives",
    "server.aggregator": "methods.aggregators",
    "attack.name": "attacks",
}
_FILES = {
    key: sorted(Path(__file__).parents[1].joinpath(*package.split(".")).glob("[!_.]*.py"))
    for key, package in PACKAGES.items()
}
_RESNETS = ("resnet9", "resnet18", "resnet34", "preact-resnet18")
BUILT_IN = {key: tuple(path.stem.replace("_", "-") for path in _FILES[key]) for key in _FILES} | {
    "model.name": ("cnn", "alexnet", *_RESNETS, "embedder"),
    SCORING: (
        *("fgsm", "ffgsm", "bim", "pgd", "square", "square-ce", "apgd-ce", "apgd-t", "fab-t"),
        *("autoattack", "deepfool", "jitter", "one-pixel"),
    ),
}
_WORDS = {"objective.name": (OWN,), "attack.name": (AUTO,), "model.name": (AUTO, OWN)}
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_LONGEST = 200


@cache
def list_short_options() -> list[str]:
    """The fields of the built-in methods. Their files are only parsed, as they import PyTorch."""
    return [
        f"{key.partition('.')[0]}.{ast.unparse(line.target)}"
        for key, paths in _FILES.items()
        for node in (node for path in paths for node in ast.parse(path.read_bytes()).body)
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
        for line in node.body
        if isinstance(line, ast.AnnAssign)
    ]


def make_speller(key: str) -> Callable[[Any], str]:
    """A reader that corrects the spelling of built-in names.

    It takes any other name as it is, so that a stored run opens without its plug-ins.
    """
    known = {letters(name): name for name in (*BUILT_IN[key], *_WORDS.get(key, ()))}

    def spell(value: Any) -> str:
        if not isinstance(value, str) or len(value) > _LONGEST:
            raise MuskoxError(f"{str(value)[:_LONGEST]!r} is not a name. {_hint(key, '')}")
        path, colon, attribute = value.strip().rpartition(":")
        module = re.sub(r"[/\\]", ".", re.sub(r"^\.[/\\]|\.py$", "", path.strip()))
        if colon and is_path(named := f"{module}:{attribute.strip()}"):
            return named
        return known.get(letters(value), value.strip())

    return spell


def is_path(name: str) -> bool:
    return bool(re.fullmatch(f"{_DOTTED}:{_DOTTED}", name))


def find_installed(name: str) -> EntryPoint | None:
    return _entry_points(tuple(sys.path)).get(name)


@cache
def _entry_points(_search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Listing them takes milliseconds, and a sweep asks for each of its rows."""
    return {entry.name: entry for entry in entry_points(group=GROUP)}


def is_plugin(key: str, name: str) -> bool:
    if name in (*BUILT_IN[key], *_WORDS.get(key, ())):
        return False
    # Any other model is timm's.
    return key != "model.name" or is_path(name) or find_installed(name) is not None


def list_methods(settings: "Settings") -> list[tuple[str, str]]:
    """Each setting that names a method or a model, with that name."""
    return [
        ("objective.name", settings.objective.name),
        ("server.aggregator", settings.server.aggregator),
        ("attack.name", settings.attack.name),
        ("model.name", settings.model.name),
        *((SCORING, name) for name in settings.evaluation.attacks),
    ]


def list_plugins(settings: "Settings") -> list[tuple[str, str]]:
    return [(key, name) for key, name in list_methods(settings) if is_plugin(key, name)]


def refuse_unknown(settings: "Settings") -> None:
    for key, name in list_plugins(settings):
        if not is_path(name) and find_installed(name) is None:
            raise MuskoxError(f"{key}: {name!r} is not known. {_hint(key, name)}")


def _hint(key: str, name: str) -> str:
    if ":" in name or name.endswith(".py"):
        return (
            "A plug-in is named as module:attribute, such as mine:loss for `loss` in mine.py. The "
            "file must be in or below the working folder, and its name must have no dash or space."
        )
    choices = [*BUILT_IN[key], *_entry_points(tuple(sys.path))]
    return f"{suggestion(name, choices)} To bring your own, name it as module:attribute."


def refuse_own(settings: "Settings", where: str) -> None:
    if own := [key for key, name in list_methods(settings) if name == OWN]:
        raise MuskoxError(
            f"{own[0]} is '{OWN}', which stands for an object passed in Python, and {where} "
            "cannot take one. Put it in a file, and name it as module:attribute."
        )
