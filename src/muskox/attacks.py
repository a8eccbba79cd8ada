"""Training attacks. Shapes and step counts are fixed and nothing syncs with the host."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from muskox.config import settings
from muskox.config.settings import chosen

ImageLoss = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SignAttack:
    """Steps along the gradient's sign inside an L-infinity ball: FGSM, FFGSM, BIM and PGD."""

    eps: float
    step: float
    steps: int
    random_start: bool

    def __call__(self, loss: ImageLoss, x: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
        """`noise` is uniform in [-1, 1]. `scale` is a tensor so that a CUDA graph can vary it."""
        eps, step = self.eps * scale, self.step * scale
        low, high = (x - eps).clamp_(min=0), (x + eps).clamp_(max=1)
        attacked = torch.addcmul(x, noise, eps).clamp_(0, 1) if self.random_start else x
        for _ in range(self.steps):
            point = attacked.detach().requires_grad_()
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(loss(point), point)
            attacked = torch.addcmul(attacked, gradient.sign(), step).clamp_(low, high)
        return attacked


def build(attack: settings.Attack) -> SignAttack:
    eps = chosen(attack.eps)
    return SignAttack(
        eps=eps,
        step=eps if attack.name == "fgsm" else chosen(attack.step),
        steps=chosen(attack.steps) if attack.name in {"bim", "pgd"} else 1,
        random_start=attack.name in {"ffgsm", "pgd"},
    )
