"""Federated adversarial training.

The names in `__all__` are the public interface. Every module in the package is private.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from muskox.errors import MuskoxError, MuskoxWarning

if TYPE_CHECKING:
    from muskox.evaluation.api import evaluate
    from muskox.store.evaluations import Evaluation as Score
    from muskox.store.saved_model import load_model
    from muskox.sweep.api import run_sweep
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
_PLACES = {
    "Run": "training.result:Run",
    "Score": "store.evaluations:Evaluation",
    "evaluate": "evaluation.api:evaluate",
    "load_model": "store.saved_model:load_model",
    "open_run": "training.result:open_run",
    "run_sweep": "sweep.api:run_sweep",
    "train": "training.simulation:train",
}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module 'muskox' has no attribute '{name}'")
    return resolve_name(f"muskox.{_PLACES[name]}")


def __dir__() -> list[str]:
    return __all__
