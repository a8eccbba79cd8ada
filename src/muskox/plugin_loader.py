"""Importing a plug-in, which happens only where the person at this machine named or installed it.

A name that comes from a run folder or a coordinator is not enough.
"""

import ast
import hashlib
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import (
    cache_from_source,
    decode_source,
    find_spec,
    module_from_spec,
    resolve_name,
)
from pathlib import Path
from types import ModuleType
from typing import Any

from muskox.config import names
from muskox.config.settings import Settings
from muskox.errors import MuskoxError, first_line, suggestion

MOST_FILES = 1000
# Wheels ship packages of these names by mistake, as Opacus's does.
_STRAYS = {"benchmarks", "examples", "scripts", "tests"}

# The source of each module of a plug-in, as imported. A reload gives its module a new spec.
_sources: dict[str, tuple[ModuleSpec | None, str]] = {}


class NotPermittedError(MuskoxError):
    pass


@contextmanager
def permit(named: Iterable[str]) -> Iterator[None]:
    """`named` must come from the person at this machine."""
    spelt = map(names.make_speller("model.name"), named)
    token = names.permitted.set(names.permitted.get().union(spelt))
    try:
        yield
    finally:
        names.permitted.reset(token)


def list_plugins(settings: Settings) -> list[str]:
    return [name for _, name in names.list_plugins(settings)]


def list_modules() -> list[str]:
    """Those of the plug-ins that have been loaded."""
    return sorted(_sources.keys() & sys.modules.keys())


def hash_sources(plugins: Iterable[str]) -> dict[str, str]:
    """A hash of the source of each plug-in. It tells one version from another."""
    return {name: _Origin.of(name).digest() for name in plugins}


def load(name: str) -> Any:
    origin = _Origin.of(name)
    try:
        module = _imported(origin)
    except MuskoxError:
        raise
    except (Exception, SystemExit) as error:  # it is the user's code, and may raise anything
        raise MuskoxError(
            f"Cannot import {origin.module}, for {name}: {describe_error(error)}"
        ) from error
    try:
        return reduce(getattr, origin.attribute.split("."), module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        hint = suggestion(origin.attribute, own) if own else "It defines no function or class."
        raise MuskoxError(f"{origin.module} has no '{origin.attribute}'. {hint}") from None


def describe_error(error: BaseException) -> str:
    """An error in the user's code, with the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    near = [each for each in frames if Path(each.filename).is_relative_to(Path.cwd())]
    own = [each for each in near if "site-packages" not in each.filename]
    where = f", at {Path(own[-1].filename).name} line {own[-1].lineno}" if own else ""
    if isinstance(error, SystemExit):
        return f"it ends the program{where}. Put its script under if __name__ == '__main__'."
    return f"{type(error).__name__}: {first_line(error)}{where}."


@dataclass(frozen=True)
class _Origin:
    module: str
    attribute: str
    root: Path  # the folder that holds its top module or package
    is_local: bool

    @classmethod
    def of(cls, name: str) -> "_Origin":
        if entry := None if names.is_path(name) else names.find_installed(name):
            module, attribute = entry.module, entry.attr or ""
        elif not names.is_path(name):
            raise MuskoxError(f"The plug-in '{name}' is not installed here. Install its package.")
        elif name not in names.permitted.get():
            raise NotPermittedError(
                f"This needs the plug-in {name}, and muskox runs only code that you name "
                f"yourself. If you trust it, add --plugin {name}"
            )
        else:
            module, _, attribute = name.partition(":")
        top = module.partition(".")[0]
        if top == "__main__":
            raise MuskoxError(f"{name} is in the running script. Move it to a file of its own.")
        if not entry and _file(Path.cwd(), module):
            return cls(module, attribute, Path.cwd(), is_local=True)
        for root in _roots(top):
            if _file(root, module):
                return cls(module, attribute, root, is_local=False)
        raise MuskoxError(
            f"Cannot find {module.replace('.', '/')}.py, for {name}. It is not in the working "
            f"folder, {Path.cwd()}, and is not installed."
        )

    def files(self) -> dict[str, Path]:
        """Its module, and those of the user's that it imports, however indirectly."""
        found: dict[str, Path] = {}
        waiting = [self.module]
        while waiting:
            module = waiting.pop()
            if module and module not in found and (path := self._own_file(module)):
                found[module], parent = path, module.rpartition(".")[0]
                package = module if path.stem == "__init__" else parent
                waiting += [parent, *_imports(_text(path), package)]
            if len(found) > MOST_FILES:
                raise MuskoxError(f"{self.module} imports over {MOST_FILES:,} files, the limit.")
        return found

    def _own_file(self, module: str) -> Path | None:
        top = module.partition(".")[0]
        roots = [self.root] * (self.is_local or top == self.module.partition(".")[0])
        if top not in {"muskox", "torch", "__main__", *sys.stdlib_module_names}:
            roots += [root for root in _roots(top) if not _holds_libraries(root)]
        return next(filter(None, (_file(root, module) for root in roots)), None)

    def digest(self) -> str:
        texts = sorted((module, _text(path)) for module, path in self.files().items())
        return hashlib.sha256(repr(texts).encode()).hexdigest()[:12]


def _roots(top: str) -> list[Path]:
    """The folders from which Python would import a top module or package. Nothing is run."""
    with suppress(ValueError):  # a module that a program has made up
        if spec := find_spec(top):
            places = spec.submodule_search_locations or [spec.origin or ""]
            return [Path(place).parent for place in places]
    return []


def _holds_libraries(root: Path) -> bool:
    is_installed = bool({"site-packages", "dist-packages"} & set(root.parts))
    return is_installed or root.is_relative_to(sysconfig.get_path("stdlib"))


def _file(root: Path, module: str) -> Path | None:
    path = root.joinpath(*module.split("."))
    return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)


def _text(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())  # which makes line endings alike
    except (OSError, SyntaxError, UnicodeError) as error:
        raise MuskoxError(f"Cannot read {path}: {first_line(error)}. Save it as UTF-8.") from None


def _imports(text: str, package: str) -> Iterator[str]:
    with suppress(SyntaxError, ValueError, ImportError):  # importing it will say what is wrong
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{each.name}" for each in node.names))


def _imported(origin: _Origin) -> ModuleType:
    """Python imports a module once, and a run must not record one source and train another."""
    files = origin.files()
    for name in files.keys() & sys.modules.keys():
        if _has_changed(sys.modules[name], files[name], is_local=origin.is_local):
            raise MuskoxError(
                f"The source of {name} has changed since Python imported it. Restart Python, or "
                "the notebook's kernel, to use the new one."
            )
    if origin.is_local and origin.module not in sys.modules:
        _make_importable(origin.root, origin.module.partition(".")[0])
    module = importlib.import_module(origin.module)
    if Path(module.__file__ or "").absolute() != files[origin.module]:
        raise MuskoxError(f"Python already has a module named {origin.module}. Rename yours.")
    for name in files.keys() & sys.modules.keys():
        _sources[name] = sys.modules[name].__spec__, _text(files[name])
    return module


def _has_changed(module: ModuleType, path: Path, *, is_local: bool) -> bool:
    if Path(getattr(module, "__file__", None) or "").absolute() != path:
        return False
    spec, source = _sources.get(module.__name__, (None, ""))
    if spec is module.__spec__:
        return source != _text(path)
    # The user's program imported it. An import renews the bytecode of a file that has changed.
    code = Path(cache_from_source(str(path)))
    return is_local and code.exists() and code.stat().st_mtime < path.stat().st_mtime


def _make_importable(folder: Path, top: str) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a file such as random.py hides no library
    importlib.invalidate_caches()
    spec, own = find_spec(top), PathFinder.find_spec(top, [str(folder)])
    if spec and own and spec.origin != own.origin:
        if top not in _STRAYS:
            raise MuskoxError(f"Python already has a module named {top}. Rename yours.")
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]
        sys.modules[top] = module = module_from_spec(own)
        if own.origin and own.loader:
            own.loader.exec_module(module)
