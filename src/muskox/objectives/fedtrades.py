"""TRADES (Zhang et al., 2019): clean cross-entropy, plus the divergence that an attack causes."""

from torch import Tensor
from torch.nn import functional

from muskox.config import settings
from muskox.core import Tensors
from muskox.objectives.base import Context, LocalModel, Objective, Perturb


def build(options: settings.Objective) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        clean = model(x)
        attacked = perturb(lambda logits: _divergence(clean.detach(), logits))
        divergence = _divergence(clean, model(attacked))
        total = functional.cross_entropy(clean, y) + options.trades_weight * divergence
        return total, {"divergence": divergence}

    return Objective(loss)


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    return functional.kl_div(
        attacked.log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True
    )
