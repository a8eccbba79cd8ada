"""BIM (Kurakin et al., 2017): several steps from the image."""

from torch import Tensor

from muskox.attacks.gradient.loop import Network, ascend, training_loss
from muskox.attacks.gradient.norms import LinfBall
from muskox.plugins import Attack, Budget


class BIM(Attack):
    capturable = True
    per_example = True

    def perturb(self, model: Network, x: Tensor, y: Tensor, budget: Budget) -> Tensor:
        ball = LinfBall(x, budget.eps)
        return ascend(model, x, y, training_loss(budget), ball, budget.step, budget.steps)
