"""Projected gradient ascent. A region gives it the step and the projection of its norm."""

from collections.abc import Callable

import torch
from torch import Tensor

from muskox.attacks.gradient.losses import Loss
from muskox.attacks.gradient.norms import Region
from muskox.plugins import Budget

Network = Callable[[Tensor], Tensor]  # from images to logits


def input_gradient(model: Network, x: Tensor, y: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
    """The gradient of the loss at these images, and their logits."""
    point = x.detach().requires_grad_()
    with torch.enable_grad():
        logits = model(point)
        return torch.autograd.grad(loss(logits, y), point)[0], logits


def ascend(
    model: Network,
    point: Tensor,
    y: Tensor,
    loss: Loss,
    region: Region,
    step: Tensor,
    steps: int,
    *,
    stop_early: bool = False,
) -> Tensor:
    """Shapes are fixed and nothing waits for the device, so a CUDA graph can replay it.

    `stop_early` gives that up: an image leaves the batch at the first step that fools the model.
    """
    if stop_early:
        attacked, rows = point.clone(), torch.arange(len(point), device=point.device)
    for _ in range(steps):
        gradient, logits = input_gradient(model, point, y, loss)
        point = region.move(point, gradient, step)
        if stop_early:
            right = (logits.argmax(1) == y).nonzero()[:, 0]
            if not len(right):
                break
            if len(right) < len(rows):
                rows, point, y, region = rows[right], point[right], y[right], region.take(right)
            attacked[rows] = point
    return attacked if stop_early else point


def training_loss(budget: Budget) -> Loss:
    """A training objective's loss already holds its labels."""
    return lambda logits, _: budget.loss(logits)
