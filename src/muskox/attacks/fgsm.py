"""FGSM (Goodfellow et al., 2015): one step of eps."""

from torch import Tensor

from muskox.attacks.gradient.loop import Network, ascend, training_loss
from muskox.attacks.gradient.norms import LinfBall
from muskox.plugins import Attack, Budget


class FGSM(Attack):
    ignores = ("attack.step", "attack.steps")
    capturable = True
    per_example = True

    def perturb(self, model: Network, x: Tensor, y: Tensor, budget: Budget) -> Tensor:
        ball = LinfBall(x, budget.eps)
        return ascend(model, x, y, training_loss(budget), ball, budget.eps, 1)

    def usual_step(self, eps: float, steps: int) -> float:
        return eps
