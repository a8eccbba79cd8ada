"""PGD in L2 (Madry et al., 2018): steps along the gradient, inside a Euclidean ball."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import Field
from torch import Tensor

from muskox.attacks._steps import Network, gradient
from muskox.plugins import Attack, Budget

_TRAVEL = 2.5  # radii, over all the steps: enough to cross the ball


@dataclass(frozen=True)
class EuclideanPGD(Attack):
    radius: Annotated[float, Field(gt=0, le=1e3)] = 0.5

    label = "PGD in L2"
    ignores = ("attack.eps", "attack.step")
    starts_at_random = True
    capturable = True
    per_example = True

    @cached_property
    def threat(self) -> tuple[str, float]:
        return "l2", self.radius

    def perturb(self, model: Network, x: Tensor, y: Tensor, budget: Budget) -> Tensor:
        radius = self.radius * budget.ramp
        attacked: Tensor = (x + budget.noise * radius / x[0].numel() ** 0.5).clamp_(0, 1)
        for _ in range(budget.steps):
            slope = gradient(model, attacked, budget)
            slope = slope / slope.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
            change = attacked - x + slope / _length(slope) * radius * _TRAVEL / budget.steps
            attacked = (x + change * (radius / _length(change)).clamp(max=1)).clamp_(0, 1)
        return attacked


def _length(x: Tensor) -> Tensor:
    return x.square().sum((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-12)
