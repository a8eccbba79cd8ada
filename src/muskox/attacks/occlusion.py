"""A rectangle of any content, where it hurts most (Wu et al., arXiv 1909.09552)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from muskox.attacks._steps import Network, gradient
from muskox.plugins import Attack, Budget

_GREY = 0.5


@dataclass(frozen=True)
class Occlusion(Attack):
    """The paper tries several places. This takes the one with the largest gradient."""

    patch: Annotated[float, Field(gt=0, le=1)] = 0.3

    capturable = True
    per_example = True

    @cached_property
    def threat(self) -> tuple[str, float]:
        return "patch", self.patch

    def perturb(self, model: Network, x: Tensor, y: Tensor, budget: Budget) -> Tensor:
        inside = self._rectangle(gradient(model, x, budget))
        attacked = torch.where(inside, x.lerp(torch.full_like(x, _GREY), budget.ramp), x)
        for _ in range(budget.steps):
            direction = gradient(model, attacked, budget).sign() * inside
            attacked = torch.addcmul(attacked, direction, budget.step).clamp_(0, 1)
        return attacked

    def usual_step(self, eps: float, steps: int) -> float:
        return super().usual_step(_GREY, steps)  # from grey to black or white

    def _rectangle(self, slope: Tensor) -> Tensor:
        height, width = slope.shape[-2:]
        tall, wide = (max(1, round(side * self.patch)) for side in (height, width))
        energy = slope.square().sum(1, keepdim=True)
        for window in ((tall, 1), (1, wide)):
            energy = functional.avg_pool2d(energy, window, stride=1)
        best = energy.flatten(1).argmax(1).view(-1, 1, 1, 1)
        rows = torch.arange(height, device=best.device)[:, None] - best // energy.shape[-1]
        columns = torch.arange(width, device=best.device) - best % energy.shape[-1]
        return (rows >= 0) & (rows < tall) & (columns >= 0) & (columns < wide)
