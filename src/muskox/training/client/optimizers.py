"""SGD and AdamW with every changing number in a tensor.

`torch.optim` reads a tensor learning rate on the host unless it is fused, and makes its state in
the first step. These two can be reset in place and replayed from a CUDA graph. Tests hold them
equal to `torch.optim`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from muskox.config.resolved import ResolvedTraining

_ADAM_BETA2, _ADAM_EPS = 0.999, 1e-8


class Optimizer:
    def __init__(self, parameters: Sequence[Tensor], training: ResolvedTraining) -> None:
        self._parameters, self._training = list(parameters), training
        adam = training.optimizer == "adamw"
        self._means = [torch.zeros_like(p) for p in parameters if adam or training.momentum]
        self._squares = [torch.zeros_like(p) for p in parameters if adam]
        self._lr = parameters[0].new_zeros(())
        self._steps = parameters[0].new_zeros(())

    def reset(self, lr: float) -> None:
        self._lr.fill_(lr)
        torch._foreach_zero_([self._steps, *self._means, *self._squares])

    def step(self, gradients: list[Tensor]) -> None:
        with torch.no_grad():
            if self._training.clip:
                norm = torch.stack(torch._foreach_norm(gradients)).norm()
                scale = (self._training.clip / (norm + 1e-6)).clamp_(max=1)
                gradients = list(torch._foreach_mul(gradients, scale))
            (self._adamw if self._squares else self._sgd)(gradients)

    def _sgd(self, gradients: list[Tensor]) -> None:
        if decay := self._training.weight_decay:
            gradients = list(torch._foreach_add(gradients, self._parameters, alpha=decay))
        if self._means:
            torch._foreach_mul_(self._means, self._training.momentum)
            torch._foreach_add_(self._means, gradients)
        direction = self._means or gradients
        torch._foreach_sub_(self._parameters, torch._foreach_mul(direction, self._lr))

    def _adamw(self, gradients: list[Tensor]) -> None:
        beta1 = self._training.momentum
        self._steps += 1
        torch._foreach_lerp_(self._means, gradients, 1 - beta1)
        torch._foreach_mul_(self._squares, _ADAM_BETA2)
        torch._foreach_addcmul_(self._squares, gradients, gradients, 1 - _ADAM_BETA2)
        # One copy of the model serves for the whole step: fresh memory is slow on a CPU.
        spread = list(torch._foreach_div(self._squares, 1 - _ADAM_BETA2**self._steps))
        torch._foreach_sqrt_(spread)
        torch._foreach_add_(spread, _ADAM_EPS)
        torch._foreach_mul_(spread, (1 - beta1**self._steps) / self._lr)
        if decay := self._training.weight_decay:
            torch._foreach_mul_(self._parameters, 1 - self._lr * decay)
        torch._foreach_addcdiv_(self._parameters, self._means, spread, -1)
