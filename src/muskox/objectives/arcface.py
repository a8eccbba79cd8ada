"""ArcFace (Deng et al., 2019): the true class must win by an angular margin."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from muskox.config import settings
from muskox.core import Tensors
from muskox.models.heads import SCALE
from muskox.objectives.base import Context, LocalModel, Objective, Perturb, log_prior, one_hot


def build(options: settings.Objective) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        logits = model(perturb())
        cosines = (logits - log_prior(context.prior) if options.prior else logits) / SCALE
        penalty = SCALE * (cosines - _widened(cosines, options.margin))
        return functional.cross_entropy(logits - penalty * one_hot(y, logits.shape[1]), y), {}

    return Objective(loss)


def _widened(cosines: Tensor, margin: float) -> Tensor:
    """cos(angle + margin). Past pi that would rise again, so there it goes on falling."""
    sines = (1 - cosines.square()).clamp(min=1e-6).sqrt()
    turned = cosines * math.cos(margin) - sines * math.sin(margin)
    return torch.where(cosines > -math.cos(margin), turned, cosines + math.cos(margin) - 1)
