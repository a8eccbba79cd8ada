"""A plain function, as the simplest form of each kind of method."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from muskox.errors import MuskoxError
from muskox.plugins import (
    Attack,
    Budget,
    Context,
    Model,
    Objective,
    Perturb,
    Server,
    ServerRule,
    Tensors,
    Update,
)

Loss = Callable[[Model, Tensor, Tensor, Perturb, Context], tuple[Tensor, Tensors]]


@dataclass(frozen=True)
class _Function:
    function: Callable[..., Any]  # with its options bound
    name: str

    @cached_property
    def label(self) -> str:
        return self.name


class LossFunction(_Function, Objective):
    def loss(
        self, model: Model, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        total, stats = check_loss(self.function(model, x, y, perturb, context))
        for name, value in stats.items():
            if value.ndim:
                raise MuskoxError(
                    f"The objective's statistic '{name}' has shape {list(value.shape)}. Only "
                    "scalars are logged, so return its mean. To send a tensor to the server, "
                    "subclass muskox.plugins.Objective."
                )
        return total, stats


class RuleFunction(_Function, ServerRule):
    def combine(self, updates: Iterable[Update], server: Server) -> Tensors:
        weights: Tensors = self.function(updates, server)
        return weights


class AttackFunction(_Function, Attack):
    def perturb(
        self, model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, budget: Budget
    ) -> Tensor:
        attacked: Tensor = self.function(model, x, y, budget)
        return attacked


def check_loss(result: object) -> tuple[Tensor, Tensors]:
    match result:
        case (Tensor(ndim=0, requires_grad=True) as loss, dict() as stats) if all(
            isinstance(name, str) and isinstance(value, Tensor) for name, value in stats.items()
        ):
            return loss, stats
    raise MuskoxError(
        "An objective must return (loss, stats): a scalar tensor that depends on the model, and a "
        "dict of scalar tensors, which may be empty."
    )


def check_images(attack: Attack, attacked: object, x: Tensor) -> Tensor:
    if not isinstance(attacked, Tensor) or attacked.shape != x.shape:
        gave = list(attacked.shape) if isinstance(attacked, Tensor) else type(attacked).__name__
        raise MuskoxError(
            f"The attack {attack.label} must return the attacked images, as a tensor of shape "
            f"{list(x.shape)}. It gave {gave}."
        )
    return attacked.detach().to(x.dtype)


def check_tensors(result: object, what: str) -> Tensors:
    if not isinstance(result, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in result.items()
    ):
        raise MuskoxError(f"{what} must be a dict from names to tensors.")
    return {name: value.detach() for name, value in result.items()}
