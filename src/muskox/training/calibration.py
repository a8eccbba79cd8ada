"""Measuring a finished model's `Population`, from the images on this machine."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from muskox import rng
from muskox.data.images import Images
from muskox.data.pool import at_once
from muskox.models.classifier import Classifier
from muskox.store.population import Population
from muskox.training.setup.run_data import RunData

_MOST_IMAGES = 2000
_MOST_ABSENT = 0.01
_LARGEST_LOSS = 1e4  # of one image
_CPU = torch.device("cpu")


def assume_population(counts: Sequence[int], *, is_balanced: bool) -> Population:
    """Training under `objective.prior` takes the prevalence out of the logits."""
    shares = (np.array(counts) + 0.5) / (sum(counts) + len(counts) / 2)  # none is quite 0
    return Population(prevalence=shares.tolist(), shift=(np.log(shares) * is_balanced).tolist())


def measure_population(model: Classifier, run_data: RunData, *, is_balanced: bool) -> Population:
    counts = np.sum(run_data.record.class_counts, 0).tolist()
    population = assume_population(counts, is_balanced=is_balanced)
    if validation := run_data.held_out.get("validation"):
        population = _fit(population, model, validation.images.take(slice(_MOST_IMAGES)))
    step = max(1, run_data.record.train // _MOST_IMAGES)
    some = (shard.take(slice(None, None, step)) for shard in run_data.shards)
    batches = (x for each in some for x, _ in each.batches(at_once(model.input_shape), _CPU))
    deviations, means = torch.cat([torch.stack(torch.std_mean(x, (1, 2, 3))) for x in batches], 1)
    return population.changed(brightness=_range(means), contrast=_range(deviations))


def measure_losses(
    population: Population, model: Classifier, images: Images, temperatures: Sequence[float]
) -> list[float]:
    """The loss at each temperature, summed over the images. Sites' sums add up."""
    images = images.take(slice(_MOST_IMAGES))
    logits, shift = _compute_logits(model, images), torch.tensor(population.shift)
    losses = (
        functional.cross_entropy(logits / each + shift, images.labels, reduction="none")
        for each in temperatures
    )
    return [float(each.nan_to_num(0).clamp(max=_LARGEST_LOSS).sum()) for each in losses]


def choose_temperature(losses: Sequence[float], temperatures: Sequence[float]) -> float:
    """The likeliest, drawn towards 1 where images are few."""
    return temperatures[int(np.argmin(np.array(losses) + 2 * np.log(temperatures) ** 2))]


def _compute_logits(model: Classifier, images: Images) -> Tensor:
    with rng.fork(0, model.mean.device), torch.no_grad():
        batches = images.batches(at_once(model.input_shape, 32), model.mean.device)
        return torch.cat([model.eval()(x).cpu() for x, _ in batches]).double()


def _range(values: Tensor) -> tuple[float, float]:
    low, high = values.nan_to_num().aminmax()
    return round(float(low), 4), round(float(high), 4)


def _fit(start: Population, model: Classifier, images: Images) -> Population:
    """The likeliest temperature and shift, drawn towards the assumed ones where images are few.

    The temperature also serves without the shift, with the classes weighed as training did.
    """
    from scipy.optimize import minimize

    counts = images.labels.bincount(minlength=len(start.shift))
    prevalence = torch.tensor(start.prevalence)
    if prevalence[counts == 0].sum() > _MOST_ABSENT:  # they would be fitted away
        return start
    logits = _compute_logits(model, images)
    if not logits.isfinite().all():
        return start
    labels, usual = images.labels, torch.tensor(start.shift, dtype=torch.float64)
    # A validation part may have been balanced by hand.
    weights = (prevalence / counts)[labels]
    weights = torch.stack([weights, weights / usual.exp()[labels]])
    weights = weights / weights.mean(1, keepdim=True) / 2

    def cost(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        moved = torch.tensor(values, requires_grad=True)
        with torch.enable_grad():
            scaled = logits * moved[0].exp()
            both = (scaled + usual + moved[1:], scaled)
            losses = [functional.cross_entropy(z, labels, reduction="none") for z in both]
            total = (weights * torch.stack(losses)).sum() + 2 * moved.square().sum()
            return float(total.detach()), torch.autograd.grad(total, moved)[0].numpy()

    first = np.zeros(len(usual) + 1)
    best = minimize(cost, first, jac=True, method="L-BFGS-B", bounds=[(-8, 8)] * len(first)).x
    return start.changed(
        temperature=round(float(np.exp(-best[0])), 6),
        shift=(usual.numpy() + best[1:]).round(6).tolist(),
    )
