"""FatCC (arXiv 2404.06776): logit calibration, and feature contrast with global prototypes."""

import torch
from torch import Tensor
from torch.nn import functional

from muskox.config import settings
from muskox.core import Tensors
from muskox.objectives.base import Context, LocalModel, Objective, Perturb, one_hot

# Finite, so that a row with nothing else in it still has a finite loss and gradient.
_MASKED = -1e9


def build(options: settings.Objective) -> Objective:
    def loss(
        model: LocalModel, x: Tensor, y: Tensor, perturb: Perturb, context: Context
    ) -> tuple[Tensor, Tensors]:
        features, logits = model.features_and_logits(perturb())
        members = one_hot(y, len(context.prior))
        if options.calibration:
            logits = logits * calibration(members.mean(0), options.alpha, options.beta)
        classification = functional.cross_entropy(logits, y)
        if not options.contrast:
            return classification, {}
        alignment = contrast(features, y, context.shared, options.temperature)
        sums = members.T @ features.detach()
        stats = {"contrast": alignment, "sums": sums, "counts": members.sum(0)}
        return classification + alignment, stats

    return (
        Objective(loss, _no_prototypes, class_means, prototypes)
        if options.contrast
        else Objective(loss)
    )


def calibration(frequency: Tensor, alpha: float, beta: float) -> Tensor:
    """Equation 14."""
    return alpha * (1 - frequency) ** beta


def contrast(features: Tensor, y: Tensor, shared: Tensors, temperature: float) -> Tensor:
    """Equation 17. An image whose class has no prototype yet adds nothing."""
    known = shared["known"]
    cosines = functional.normalize(features) @ functional.normalize(shared["prototypes"]).T
    scores = (cosines / temperature).masked_fill(known == 0, _MASKED)
    return (functional.cross_entropy(scores, y, reduction="none") * known[y]).mean()


def _no_prototypes(classes: int, features: int) -> Tensors:
    return {"prototypes": torch.zeros(classes, features), "known": torch.zeros(classes)}


def class_means(totals: Tensors) -> Tensors:
    """Equation 15. The counts stay with the client."""
    counts = totals["counts"]
    return {"means": totals["sums"] / counts.clamp(min=1)[:, None], "present": counts.sign()}


def prototypes(shared: Tensors, reports: Tensors) -> Tensors:
    """Equation 16, over the clients that hold the class."""
    holders = reports["present"]
    means = reports["means"] / holders.clamp(min=1)[:, None]
    return {
        "prototypes": torch.where(holders[:, None] > 0, means, shared["prototypes"]),
        "known": torch.maximum(shared["known"], holders.sign()),
    }
