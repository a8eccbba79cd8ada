"""Federated standard training: no attack."""

from torch import Tensor
from torch.nn import functional

from muskox.config import settings
from muskox.core import Tensors
from muskox.objectives.base import Context, LocalModel, Objective, Perturb


def build(options: settings.Objective) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        return functional.cross_entropy(model(x), y), {}

    return Objective(loss)
