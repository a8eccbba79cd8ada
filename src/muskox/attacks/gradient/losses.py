"""What an attack raises."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]  # from a batch's logits and labels to one number

_JITTER_SCALE, _JITTER_NOISE = 10, 0.1


def margins(logits: Tensor, y: Tensor) -> Tensor:
    """How far the best wrong class is ahead. Unlike cross-entropy, it never saturates."""
    others = logits.scatter(1, y[:, None], -torch.inf).amax(1)
    return others - logits.gather(1, y[:, None])[:, 0]


def margin(logits: Tensor, y: Tensor) -> Tensor:
    return margins(logits, y).sum()


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(logits, y, reduction="sum")


def jitter(logits: Tensor, y: Tensor) -> Tensor:
    """Schwinn et al. (2021). Its term for an image that is already broken is not needed here."""
    scaled = _JITTER_SCALE * logits / logits.abs().amax(1, keepdim=True).clamp(min=1e-30)
    noisy = scaled.softmax(1) + _JITTER_NOISE * torch.randn_like(logits)
    return (noisy - functional.one_hot(y, logits.shape[1])).square().mean(1).sum()
