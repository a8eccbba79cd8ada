"""The unknown check: the classes' spread from one round of sums, and its threshold in the next."""

from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from muskox import rng
from muskox.models.classifier import Classifier
from muskox.models.unknown_check import measure_distance
from muskox.state import UNKNOWN, State, Task, Tensors, strip_prefix
from muskox.training.job import Job
from muskox.training.measurements.measurement import (
    Measurement,
    add_features,
    feature_zeros,
    find_moments,
)

_THRESHOLD, _WHITENING, _CENTRES = (f"{UNKNOWN}/{n}" for n in ("threshold", "whitening", "centres"))
_MOST_IMAGES, _MOST_FEATURES = 2000, 2048
_SHRINKAGE = 0.1  # of the mean variance, in every direction
_KEPT = 0.998  # of the model's own images. Their tail is heavier, so about 1% are refused
_WIDEST_BARS = 0.6  # of a side. A phone's upright photo, in a frame of 4:3, leaves 0.58
_LEAST_DEVIATION = 0.02
# An adviser's log distances deviate by 0.14 to 0.22 on photos and scans. Without that knowledge,
# a few validation images give a bound so wide that it refuses nothing.
_USUAL_DEVIATION, _USUAL_WEIGHT = 0.16, 8  # which counts as so many images


class ClassSpread(Measurement):
    """Each class's mean, and the covariance that they share."""

    def is_due(self) -> bool:
        return self.job.adviser is not None and _WHITENING not in self.state.pooled

    def zeros(self) -> Tensors:
        return feature_zeros(self.job.model.classes, _count_features(self.job))

    def add_up(self, sums: Tensors, task: Task, model: Classifier) -> Iterator[None]:
        embed = _choose_features(self.job, model)
        generator = rng.generator(self.job.settings.seed, "bars", task.client)
        sees_bars = self.job.settings.data.pad and not self.job.adviser
        for x, y in self.training_batches(task, _MOST_IMAGES):
            add_features(sums, embed(_add_bars(x, generator) if sees_bars else x), y)
            yield

    def conclude(self, sums: Tensors) -> Tensors:
        counts, means, scatter = find_moments(sums)
        covariance = (scatter / counts.sum().clamp(min=1)).nan_to_num(0, 0, 0)
        variances, axes = torch.linalg.eigh(covariance)
        variances = variances.clamp(min=0) + _SHRINKAGE * variances.mean().clamp(min=1e-6)
        whitening = axes / (variances * len(variances)).sqrt() @ axes.T  # distances are about 1
        means = means.where(counts[:, None] >= 0.5, means[counts.argmax()])  # a class with no image
        return {_WHITENING: whitening, _CENTRES: means @ whitening}


class DistanceThreshold(Measurement):
    """The bound that a new image stays under, by Student's t. Few images give a wider one."""

    def is_due(self) -> bool:
        return _WHITENING in self.state.pooled and _THRESHOLD not in self.state.pooled

    def zeros(self) -> Tensors:
        return {"moments": torch.zeros(3)}

    def add_up(self, sums: Tensors, task: Task, model: Classifier) -> Iterator[None]:
        fitted = [self.state.pooled[name].to(self.job.device) for name in (_WHITENING, _CENTRES)]
        embed = _choose_features(self.job, model)
        for x, _ in self.validation_batches(task):
            distances = measure_distance(embed(x), *fitted)
            sums["moments"] += torch.stack([(distances**power).sum() for power in range(3)])
            yield

    def conclude(self, sums: Tensors) -> Tensors:
        from scipy.special import stdtrit

        images, total, squares = sums["moments"].nan_to_num(0, 0, 0).tolist()
        threshold, images = 0.0, round(images)
        if images > 1:
            prior = _USUAL_WEIGHT if self.job.adviser else 0
            freedom = images - 1 + prior
            scatter = squares - total**2 / images + prior * _USUAL_DEVIATION**2
            variance = max(_LEAST_DEVIATION**2, scatter / freedom)
            reach = stdtrit(freedom, _KEPT) * (variance * (1 + 1 / images)) ** 0.5
            threshold = total / images + reach
        return {_THRESHOLD: torch.tensor(threshold), f"{UNKNOWN}/images": torch.tensor(images)}


def fit_here(job: Job) -> Tensors:
    """From the finished model and this machine's images, where the rounds gave no check."""
    if not job.validation or _count_features(job) > _MOST_FEATURES:
        return {}
    state, model = State(0, {}, {}), job.copy_model(tuned=False).eval()
    for each in (ClassSpread(job, state), DistanceThreshold(job, state)):
        sums = {name: value.to(job.device) for name, value in each.zeros().items()}
        with rng.fork(0, job.device):
            for client in range(len(job.shards)):
                deque(each.add_up(sums, Task(0, client, 0, 0, 0), model), 0)
        found = each.conclude({k: v.cpu().double() for k, v in sums.items()})
        state.pooled.update({name: value.float() for name, value in found.items()})
    return strip_prefix(UNKNOWN, state.pooled)


def _count_features(job: Job) -> int:
    return (job.adviser.reduce() if job.adviser else job.model).feature_count


def _choose_features(job: Job, model: Classifier) -> Callable[[Tensor], Tensor]:
    """In float32, as `predict` has them."""
    network = job.adviser.reduce() if job.adviser else model
    return torch.no_grad()(lambda x: functional.normalize(network.features(x)))


def _add_bars(x: Tensor, generator: torch.Generator) -> Tensor:
    """On half of the images, as padding does. The model itself sees those of any other shape."""
    widths = _WIDEST_BARS * torch.rand(len(x), 1, 1, 1, generator=generator)
    kinds = torch.randint(4, widths.shape, generator=generator)
    rows, columns = (torch.linspace(-1, 1, side).abs() for side in x.shape[2:])
    is_bar = (kinds == 0) & (rows[:, None] > 1 - widths) | (kinds == 1) & (columns > 1 - widths)
    return x * ~is_bar.to(x.device)
