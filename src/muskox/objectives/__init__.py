"""What a client minimises. Each objective is a module with a `build` function."""

from importlib import import_module

from muskox.config import settings
from muskox.objectives.base import Objective


def build(objective: settings.Objective) -> Objective:
    built: Objective = import_module(f"{__name__}.{objective.name}").build(objective)
    return built
