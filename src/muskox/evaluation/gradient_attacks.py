"""FGSM, FFGSM, BIM and PGD for scoring, which are one loop with different arguments."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from muskox.evaluation.threat import Logits, Threat


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(logits, y, reduction="none")


def pgd(
    model: Logits,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int,
    step: float,
    random_start: bool = True,
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
    stop_early: bool = True,
) -> Tensor:
    """With `stop_early`, an image leaves the batch at the first step that fools the model."""
    attacked = threat.random_point(x) if random_start else x.clone()
    active = torch.arange(len(x), device=x.device)
    for _ in range(steps):
        point = attacked[active].requires_grad_()
        with torch.enable_grad():
            logits = model(point)
            (gradient,) = torch.autograd.grad(loss(logits, y[active]).sum(), point)
        moved = threat.project(point.detach() + step * threat.direction(gradient), x[active])
        if stop_early:
            standing = logits.argmax(1) == y[active]
            active, moved = active[standing], moved[standing]
        if not len(active):
            break
        attacked[active] = moved
    return attacked
