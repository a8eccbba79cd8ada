"""Fast FGSM (Wong et al., 2020): one step from a random start."""

from torch import Tensor

from muskox.attacks.gradient.loop import Network, ascend, training_loss
from muskox.attacks.gradient.norms import LinfBall, add_noise
from muskox.plugins import Attack, Budget


class FFGSM(Attack):
    ignores = ("attack.steps",)
    starts_at_random = True
    capturable = True
    per_example = True

    def perturb(self, model: Network, x: Tensor, y: Tensor, budget: Budget) -> Tensor:
        ball, start = LinfBall(x, budget.eps), add_noise(x, budget.noise, budget.eps)
        return ascend(model, start, y, training_loss(budget), ball, budget.step, 1)

    def usual_step(self, eps: float, steps: int) -> float:
        return eps * 1.25
