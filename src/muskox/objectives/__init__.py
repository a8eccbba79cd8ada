"""What a client minimises. Each objective is a module with a `build` function."""

from importlib import import_module

from muskox.config import settings
from muskox.objectives import own, proximal
from muskox.objectives.base import Loss, Objective


def build(options: settings.Objective, loss: Loss | None = None) -> Objective:
    """`loss` is the user's own, in place of the named one."""
    built: Objective = (
        own.build(loss) if loss else import_module(f"{__name__}.{options.name}").build(options)
    )
    return proximal.added_to(built, options.proximal) if options.proximal else built
