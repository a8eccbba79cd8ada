"""PGD in L2 (Madry et al., 2018): steps along the gradient, inside a Euclidean ball."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import Field
from torch import Tensor

from muskox.attacks.gradient.loop import Network, ascend, training_loss
from muskox.attacks.gradient.norms import Region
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
        start = (x + budget.noise * radius / x[0].numel() ** 0.5).clamp_(0, 1)
        ball = _Ball(x, radius, budget.steps)
        return ascend(model, start, y, training_loss(budget), ball, radius, budget.steps)


@dataclass
class _Ball(Region):
    """Cheaper than scoring's `L2Ball`: it stays in float32, and clips to [0, 1] only last."""

    steps: int

    def direction(self, gradient: Tensor) -> Tensor:
        slope = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
        return slope / _length(slope)

    def move(self, point: Tensor, gradient: Tensor, step: Tensor) -> Tensor:
        change = point - self.x + self.direction(gradient) * step * _TRAVEL / self.steps
        return (self.x + change * (self.eps / _length(change)).clamp(max=1)).clamp_(0, 1)


def _length(x: Tensor) -> Tensor:
    return x.square().sum((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-12)
