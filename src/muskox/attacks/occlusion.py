"""A rectangle of any content, where it hurts most (Wu et al., arXiv 1909.09552)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from muskox.attacks.base import ImageLoss, input_gradient

_GREY = 0.5


@dataclass(frozen=True)
class Occlusion:
    """The paper tries several places. This takes the one with the largest gradient."""

    patch: float
    step: float
    steps: int

    def __call__(self, loss: ImageLoss, x: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
        inside = self._rectangle(input_gradient(loss, x))
        attacked = torch.where(inside, x.lerp(torch.full_like(x, _GREY), scale), x)
        for _ in range(self.steps):
            direction = input_gradient(loss, attacked).sign() * inside
            attacked = torch.addcmul(attacked, direction, self.step * scale).clamp_(0, 1)
        return attacked

    def _rectangle(self, gradient: Tensor) -> Tensor:
        height, width = gradient.shape[-2:]
        tall, wide = (max(1, round(side * self.patch)) for side in (height, width))
        energy = gradient.square().sum(1, keepdim=True)
        for window in ((tall, 1), (1, wide)):
            energy = functional.avg_pool2d(energy, window, stride=1)
        best = energy.flatten(1).argmax(1).view(-1, 1, 1, 1)
        rows = torch.arange(height, device=best.device)[:, None] - best // energy.shape[-1]
        columns = torch.arange(width, device=best.device) - best % energy.shape[-1]
        return (rows >= 0) & (rows < tall) & (columns >= 0) & (columns < wide)
