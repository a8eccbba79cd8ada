"""Federated adversarial training.

The names in `__all__` are the public interface. Every module in the package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from muskox.errors import MuskoxError, MuskoxWarning

if TYPE_CHECKING:
    from muskox.evaluation.api import evaluate
    from muskox.evaluation.score import Score
    from muskox.store.saved_model import load_model
    from muskox.sweep.calls import run_sweep
    from muskox.training.result import Run, open_run
    from muskox.training.simulation import train

__all__ = [
    "MuskoxError",
    "MuskoxWarning",
    "Run",
    "Score",
    "evaluate",
    "load_model",
    "open_run",
    "run_sweep",
    "train",
]

# Imported on first use, so that the command line starts without PyTorch.
_MODULES = {
    "Run": "training.result",
    "Score": "evaluation.score",
    "evaluate": "evaluation.api",
    "load_model": "store.saved_model",
    "open_run": "training.result",
    "run_sweep": "sweep.calls",
    "train": "training.simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'muskox' has no attribute '{name}'")
    return getattr(import_module(f"muskox.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
