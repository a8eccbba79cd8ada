"""TRADES (Zhang et al., 2019): clean cross-entropy, plus the divergence that an attack causes."""

from torch import Tensor
from torch.nn import functional

from muskox.config import settings
from muskox.core import Tensors
from muskox.objectives.base import Context, LocalModel, Objective, Perturb, divergence


def build(options: settings.Objective) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        clean = model(x)
        attacked = perturb(lambda logits: divergence(clean.detach(), logits).mean())
        gap = divergence(clean, model(attacked)).mean()
        total = functional.cross_entropy(clean, y) + options.trades_weight * gap
        return total, {"divergence": gap}

    return Objective(loss)
