"""A hash of a module or a loss that was passed in Python, so that a resume can recognise it.

It covers the code, and the values that the code refers to. It leaves out the module's weights.
"""

import dis
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from joblib.hashing import NumpyHasher
from torch import Tensor, nn

_OF_EVERY_CLASS = {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "_abc_impl"}


def hash_objects(model: nn.Module | None, loss: object) -> str | None:
    """None where something in them cannot be hashed."""
    weights = model.state_dict(keep_vars=True).values() if model else ()
    try:
        return str(_Hasher({*map(id, weights)}).hash((model, loss)))[:16]
    except Exception:  # pickling runs the user's code, which may raise anything
        return None


class _Hasher(NumpyHasher):  # type: ignore[misc]
    def __init__(self, weights: set[int]) -> None:
        super().__init__("sha1")
        self._weights, self._met = weights, set[int]()

    def save(self, value: Any) -> None:
        super().save(self._described(value))

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            content = None if id(value) in self._weights else value.detach().cpu().tolist()
            return [*value.shape], str(value.dtype), value.requires_grad, content
        if isinstance(value, ModuleType):
            if not _is_installed(value):
                raise LookupError("what is read from this module is unknown")
            return value.__name__
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if not isinstance(value, FunctionType | type):
            return [value.__wrapped__] if hasattr(type(value), "cache_info") else value
        if _is_installed(value) or id(value) in self._met:
            return value.__module__, value.__qualname__
        self._met.add(id(value))
        if isinstance(value, type):
            own = {k: v for k, v in vars(value).items() if k not in _OF_EVERY_CLASS}
            return value.__bases__, own
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, _globals(value)


def _globals(function: FunctionType) -> dict[str, Any]:
    """Those that it reads. For a module of the user's, the attributes that it names."""
    steps = [*_instructions(function.__code__)]
    for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
        spec = find_spec(top := name.partition(".")[0])
        if not _is_library(top, spec.origin if spec else None):
            raise LookupError("it imports the user's own code as it runs")
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    attributes = {step.argval for step in steps if step.opname in {"LOAD_ATTR", "LOAD_METHOD"}}
    found, opened = {}, set()
    waiting = [(name, function.__globals__[name]) for name in read & function.__globals__.keys()]
    while waiting:
        name, value = waiting.pop()
        if not isinstance(value, ModuleType) or _is_installed(value):
            found[name] = value
        elif (module := value.__name__) not in opened:
            opened.add(module)
            waiting += [(f"{module}.{k}", vars(value)[k]) for k in attributes & vars(value).keys()]
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_installed(value: FunctionType | type | ModuleType) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    top = name.partition(".")[0]
    return _is_library(top, getattr(sys.modules.get(top), "__file__", None))


def _is_library(top: str, file: str | None) -> bool:
    is_installed = bool({"site-packages", "dist-packages"} & {*Path(file or "").parts})
    return is_installed or top in {"muskox", *sys.stdlib_module_names}
