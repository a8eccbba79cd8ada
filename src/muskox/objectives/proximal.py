"""FedProx (Li et al., 2020): a pull towards the global weights, added to any objective."""

from dataclasses import replace

import torch
from torch import Tensor

from muskox.core import Tensors
from muskox.objectives.base import Context, LocalModel, Objective, Perturb, checked


def added_to(objective: Objective, mu: float) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        own, stats = checked(objective.loss(model, x, y, perturb, context))
        gaps = [(p - context.weights[name]).square().sum() for name, p in model.named_parameters()]
        pull = mu / 2 * torch.stack(gaps).sum()
        return own + pull, stats | {"proximal": pull}

    return replace(objective, loss=loss)
