"""`torch.optim`'s fused SGD and AdamW, with state that a CUDA graph can replay.

Only the fused kernels read a tensor learning rate without waiting for the device. They are called
as functions, since the classes make their state in the first step and take a second to load.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from muskox.config.resolved import ResolvedTraining

_LARGEST_GRADIENT = 30.0  # of one weight. It travels as a change, and masking takes none past 31


class Optimizer:
    def __init__(self, parameters: Sequence[Tensor], training: ResolvedTraining) -> None:
        self._parameters, self._training = list(parameters), training
        for p in parameters:
            if torch.empty_like(p).stride() != p.stride():  # the kernels cannot skip a slice's gaps
                p.data = p.data.clone()
        is_adam = training.optimizer == "adamw"
        self._lr = torch.zeros((), dtype=torch.float32, device=parameters[0].device)
        self._means = [torch.zeros_like(p) for p in parameters if is_adam or training.momentum]
        self._squares = [torch.zeros_like(p) for p in parameters if is_adam]
        self._steps = [torch.zeros_like(self._lr) for _ in self._squares]
        self.state = [*self._means, *self._squares, *self._steps]

    def reset(self, lr: float) -> None:
        """Starts afresh, in place."""
        torch._foreach_zero_([self._lr, *self.state])
        self._lr.fill_(lr)

    @torch.no_grad()
    def step(self, gradients: list[Tensor], images: int) -> None:
        training, parameters = self._training, self._parameters
        # The kernels pair a parameter's values with its gradient's by their order in memory.
        gradients = [
            g if g.stride() == p.stride() else torch.empty_like(p).copy_(g)
            for p, g in zip(parameters, gradients, strict=True)
        ]
        if training.clip:
            norm = torch.stack(torch._foreach_norm(gradients)).norm()
            scale = (training.clip / (norm + 1e-6)).clamp_(max=1)
            gradients = list(torch._foreach_mul(gradients, scale))
        options: dict[str, Any] = {"fused": True, "lr": self._lr, "maximize": False}
        options |= {"weight_decay": training.weight_decay}
        if training.optimizer == "adamw":
            options |= {"beta1": training.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            adamw(parameters, gradients, self._means, self._squares, [], self._steps, **options)
        else:
            options |= {"momentum": training.momentum, "dampening": 0, "nesterov": False}
            sgd(parameters, gradients, [*self._means], **options)

    def finish(self) -> None:
        """Every step has been taken already."""


class Accumulator:
    """Under Muon the server steps. A client moves once, against its images' mean gradient."""

    def __init__(self, parameters: Sequence[Tensor], training: ResolvedTraining) -> None:
        self._parameters = list(parameters)
        self._sums = [torch.zeros_like(p) for p in parameters]
        self._images = parameters[0].new_zeros(())
        self.state = [self._images, *self._sums]

    def reset(self, lr: float) -> None:
        torch._foreach_zero_(self.state)

    def step(self, gradients: list[Tensor], images: int) -> None:
        torch._foreach_add_(self._sums, gradients, alpha=images)
        self._images.add_(images)

    @torch.no_grad()
    def finish(self) -> None:
        for parameter, total in zip(self._parameters, self._sums, strict=True):
            parameter.sub_(total.div_(self._images).clamp_(-_LARGEST_GRADIENT, _LARGEST_GRADIENT))
