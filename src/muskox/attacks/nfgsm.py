"""N-FGSM (de Jorge et al., 2022): noise of twice eps, one step, and no projection."""

import torch
from torch import Tensor

from muskox.attacks._steps import Network, gradient
from muskox.plugins import Attack, Budget


class NoiseFGSM(Attack):
    label = "N-FGSM"
    ignores = ("attack.steps",)
    starts_at_random = True
    capturable = True
    per_example = True

    def perturb(self, model: Network, x: Tensor, y: Tensor, budget: Budget) -> Tensor:
        noisy = torch.addcmul(x, budget.noise, 2 * budget.eps).clamp_(0, 1)
        return torch.addcmul(noisy, gradient(model, noisy, budget).sign(), budget.step).clamp_(0, 1)

    def usual_step(self, eps: float, steps: int) -> float:
        return eps

    def usual_eps(self, scored: float) -> float:
        """An eighth more, to the nearest half level, which makes up for its single step."""
        return round(scored * 9 / 8 * 510) / 510
