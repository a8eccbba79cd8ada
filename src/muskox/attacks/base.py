"""The contract between the client step and a training attack."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

ImageLoss = Callable[[Tensor], Tensor]


class Attack(Protocol):
    def __call__(self, loss: ImageLoss, x: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
        """`noise` is uniform in [-1, 1]. `scale` is a tensor so that a CUDA graph can vary it."""


def input_gradient(loss: ImageLoss, x: Tensor) -> Tensor:
    point = x.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(loss(point), point)[0]
