"""A loss that the user passes in from Python."""

from torch import Tensor

from muskox.core import Tensors
from muskox.errors import MuskoxError
from muskox.objectives.base import Context, LocalModel, Loss, Objective, Perturb, checked

# The other fields of a line of metrics.jsonl.
_TAKEN = {"attacked", "clean", "clients", "examples", "loss", "lr", "on", "pgd", "round", "seconds"}


def build(own: Loss) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        total, stats = checked(own(model, x, y, perturb, context))
        for name, value in stats.items():
            if value.ndim:
                raise MuskoxError(
                    f"The objective's statistic '{name}' has shape {list(value.shape)}. Only "
                    "scalars are logged, so return its mean."
                )
            if name in _TAKEN:
                raise MuskoxError(f"muskox logs a '{name}' of its own. Rename that statistic.")
        return total, stats

    return Objective(loss)
