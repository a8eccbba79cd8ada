"""N-FGSM (de Jorge et al., 2022): noise of twice eps, one step, and no projection."""

from dataclasses import dataclass

import torch
from torch import Tensor

from muskox.attacks.base import ImageLoss, input_gradient


@dataclass(frozen=True)
class NoiseFGSM:
    eps: float
    step: float

    def __call__(self, loss: ImageLoss, x: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
        noisy = torch.addcmul(x, noise, 2 * self.eps * scale).clamp_(0, 1)
        direction = input_gradient(loss, noisy).sign()
        return torch.addcmul(noisy, direction, self.step * scale).clamp_(0, 1)
