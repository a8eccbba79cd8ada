"""Steps along the gradient's sign inside an L-infinity ball: FGSM, FFGSM, BIM and PGD."""

from dataclasses import dataclass

import torch
from torch import Tensor

from muskox.attacks.base import ImageLoss, input_gradient


@dataclass(frozen=True)
class SignAttack:
    eps: float
    step: float
    steps: int
    random_start: bool

    def __call__(self, loss: ImageLoss, x: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
        eps, step = self.eps * scale, self.step * scale
        low, high = (x - eps).clamp_(min=0), (x + eps).clamp_(max=1)
        attacked = torch.addcmul(x, noise, eps).clamp_(0, 1) if self.random_start else x
        for _ in range(self.steps):
            direction = input_gradient(loss, attacked).sign()
            attacked = torch.addcmul(attacked, direction, step).clamp_(low, high)
        return attacked
