"""CalFAT (Chen et al., 2022): the class prior calibrates the loss, and an attack on the KL."""

from torch import Tensor
from torch.nn import functional

from muskox.config import settings
from muskox.core import Tensors
from muskox.objectives.base import Context, LocalModel, Objective, Perturb, divergence, log_prior


def build(options: settings.Objective) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        # With objective.prior, the model has added it already.
        offset = 0 if options.prior else log_prior(context.prior)
        clean = model(x).detach() + offset
        attacked = perturb(lambda logits: divergence(clean, logits + offset).mean())
        return functional.cross_entropy(model(attacked) + offset, y), {}

    return Objective(loss)
