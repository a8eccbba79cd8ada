"""A rectangle of any content, where it hurts most (Wu et al., arXiv 1909.09552)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from muskox.attacks.gradient.loop import Network, ascend, input_gradient, training_loss
from muskox.attacks.gradient.norms import Patch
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
        patch, loss = Patch(x, self.patch), training_loss(budget)
        patch.mask = patch.strongest(input_gradient(model, x, y, loss)[0].square())
        start = torch.where(patch.mask, x.lerp(torch.full_like(x, _GREY), budget.ramp), x)
        return ascend(model, start, y, loss, patch, budget.step, budget.steps)

    def usual_step(self, eps: float, steps: int) -> float:
        return super().usual_step(_GREY, steps)  # from grey to black or white
