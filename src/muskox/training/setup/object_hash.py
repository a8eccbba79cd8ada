"""A hash of a module or a loss that was passed in Python, so that a resume can recognise it.

It covers the code, and the values that the code refers to. It leaves out the module's weights.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from joblib.hashing import NumpyHasher
from torch import Tensor, nn

_OF_EVERY_CLASS = {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__"}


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
            return value.__name__
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if not isinstance(value, FunctionType | type):
            return value
        if _is_installed(value) or id(value) in self._met:
            return value.__module__, value.__qualname__
        self._met.add(id(value))
        if isinstance(value, type):
            return value.__bases__, {
                k: v for k, v in vars(value).items() if k not in _OF_EVERY_CLASS
            }
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, _globals(value)


def _globals(function: FunctionType) -> dict[str, Any]:
    """Those that it names, and what it names in the user's own modules."""
    names = {*_names(function.__code__)}
    found = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, module in [*found.items()]:
        if isinstance(module, ModuleType) and not _is_installed(module):
            found |= {f"{name}.{each}": vars(module)[each] for each in names & vars(module).keys()}
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_installed(value: FunctionType | type | ModuleType) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    if name.partition(".")[0] in {"muskox", *sys.stdlib_module_names}:
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return bool(file and {"site-packages", "dist-packages"} & {*Path(file).parts})
