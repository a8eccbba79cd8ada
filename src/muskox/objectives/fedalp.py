"""Adversarial logit pairing (Kannan et al., 2018)."""

from torch import Tensor
from torch.nn import functional

from muskox.config import settings
from muskox.core import Tensors
from muskox.objectives.base import Context, LocalModel, Objective, Perturb


def build(options: settings.Objective) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        attacked = model(perturb())
        pairing = (attacked - model(x)).square().sum(1).mean()
        total = functional.cross_entropy(attacked, y) + options.alp_weight * pairing
        return total, {"pairing": pairing}

    return Objective(loss)
