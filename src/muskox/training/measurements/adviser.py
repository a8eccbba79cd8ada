"""The adviser's head, from one round of sums, and its accuracy on validation images in the next."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from muskox.config.values import AUTO
from muskox.models.classifier import Classifier
from muskox.state import (
    ADVISER_HEAD,
    ADVISER_SCORE,
    MAY_MIRROR,
    State,
    Task,
    Tensors,
    add_prefix,
    strip_prefix,
)
from muskox.training.job import Job
from muskox.training.measurements.measurement import (
    add_features,
    balanced_batches,
    count_by_class,
    feature_zeros,
    find_noise,
    validation_batches,
)

MOST_IMAGES = 5000  # of all the clients together. More would take minutes, and add little
_SHRINKAGE = 0.2  # the scatter gets this much of one image's variance, in every direction
_TEMPERATURE = 3.0  # features are not Gaussian, so the model's own odds are too sure
_FEWEST_OF_CLASS, _RIGHT_BOTH_WAYS = 3, 0.65
_COUNTED, _SHARPNESS = 0.4, 50.0  # with noise: what an image adds to its count; on the logits
_UNSEEN = -1e4  # the logit of a class that it has no image of


class AdviserHead:
    """Linear discriminant analysis, with the classes weighed alike. Skew cannot touch its sums."""

    def is_due(self, job: Job, state: State) -> bool:
        return _lacks_head(job, state) and not job.settings.privacy.adds_noise

    def zeros(self, job: Job) -> Tensors:
        assert job.adviser is not None
        return feature_zeros(*job.adviser.head.weight.shape)

    def add_up(
        self, sums: Tensors, job: Job, state: State, task: Task, model: Classifier
    ) -> Iterator[None]:
        images = replace(job.shard(task), labels=job.labels(task))
        for x, y in balanced_batches(job, images, MOST_IMAGES):
            add_features(sums, compute_features(job, x), y)
            yield

    def conclude(self, sums: Tensors, job: Job, state: State) -> Tensors:
        counts, products = sums["images"].clamp(min=0), sums["products"]
        total = counts.sum().clamp(min=1)
        means, centre = (
            sums["features"] / counts.clamp(min=1)[:, None],
            sums["features"].sum(0) / total,
        )
        variance = (products.trace() / total - centre.square().sum()).clamp(min=1e-4)
        scatter = products - (means.T * counts) @ means
        scatter.diagonal().add_(_SHRINKAGE * variance)
        offsets = (means - centre) * (counts > 0)[:, None]
        weight = torch.linalg.solve_ex(scatter / total, offsets.T)[0].T.nan_to_num(0, 0, 0)
        bias = -(weight * (centre + offsets / 2)).sum(1) / _TEMPERATURE
        head = {"weight": weight / _TEMPERATURE, "bias": bias.where(counts > 0, _UNSEEN)}
        return add_prefix(ADVISER_HEAD, head)


class NoisyAdviserHead:
    """The nearest class mean. Noise would swamp the products of a few thousand images' features."""

    budget_share = 0.25

    def is_due(self, job: Job, state: State) -> bool:
        return _lacks_head(job, state) and job.settings.privacy.adds_noise

    def zeros(self, job: Job) -> Tensors:
        assert job.adviser is not None
        classes, width = job.adviser.head.weight.shape
        return {"features": torch.zeros(classes, width + 1)}

    def add_up(
        self, sums: Tensors, job: Job, state: State, task: Task, model: Classifier
    ) -> Iterator[None]:
        images = replace(job.shard(task), labels=job.labels(task))
        for x, y in balanced_batches(job, images, MOST_IMAGES):
            features = functional.normalize(compute_features(job, x).nan_to_num(0, 0, 0))
            counted = functional.pad(features, (0, 1), value=_COUNTED) / math.hypot(1, _COUNTED)
            sums["features"].index_add_(0, y, counted)
            yield

    def conclude(self, sums: Tensors, job: Job, state: State) -> Tensors:
        totals, counts = sums["features"][:, :-1], sums["features"][:, -1] / _COUNTED
        noise = find_noise(job, self) ** 2 * job.settings.clients * totals.shape[1]
        is_known, counts = counts > noise**0.5 / 8, counts.clamp(min=1)
        centre = totals.sum(0) / counts.sum()
        offsets = (totals / counts[:, None] - centre) * is_known[:, None]
        # The noise lengthens each mean, and a rare class's most, by an amount that is known.
        lengths = (offsets.square().sum(1) - noise / counts**2).clamp(min=0)
        bias = -_SHARPNESS * (offsets @ centre + lengths / 2)
        head = {"weight": _SHARPNESS * offsets, "bias": bias.where(is_known, _UNSEEN)}
        return add_prefix(ADVISER_HEAD, head)


def _lacks_head(job: Job, state: State) -> bool:
    return job.adviser is not None and not strip_prefix(ADVISER_HEAD, state.pooled)


class AdviserAccuracy:
    """For `training.flip=auto`, it is also asked about the images' mirror images."""

    def is_due(self, job: Job, state: State) -> bool:
        has_head = bool(strip_prefix(ADVISER_HEAD, state.pooled))
        return has_head and not strip_prefix(ADVISER_SCORE, state.pooled)

    def zeros(self, job: Job) -> Tensors:
        return {name: torch.zeros(job.model.classes) for name in ("images", "right", "both")}

    def add_up(
        self, sums: Tensors, job: Job, state: State, task: Task, model: Classifier
    ) -> Iterator[None]:
        head = {k: v.to(job.device) for k, v in strip_prefix(ADVISER_HEAD, state.pooled).items()}

        def classify(x: Tensor) -> Tensor:
            features = compute_features(job, x)
            return functional.linear(features, head["weight"], head["bias"]).argmax(1)

        for x, y in validation_batches(job, task):
            count_by_class(sums["images"], y)
            count_by_class(sums["right"], y, is_right := classify(x) == y)
            if job.settings.training.flip == AUTO:
                count_by_class(sums["both"], y, is_right & (classify(x.flip(3)) == y))
            yield

    def conclude(self, sums: Tensors, job: Job, state: State) -> Tensors:
        # Of two classes that are each other's mirror image, half at most are right both ways.
        judged = sums["images"] >= _FEWEST_OF_CLASS
        weakest = (sums["both"] / sums["images"])[judged].sort().values[:2]
        may_mirror = len(weakest) == 2 and bool(weakest.mean() > _RIGHT_BOTH_WAYS)
        score = {name: sums[name] for name in ("images", "right")}
        return add_prefix(ADVISER_SCORE, score) | {MAY_MIRROR: torch.tensor(may_mirror)}


def find_accuracy(score: Tensors) -> float:
    return float(score["right"].sum() / score["images"].sum())


def compute_features(job: Job, x: Tensor) -> Tensor:
    assert job.adviser is not None
    with torch.no_grad(), job.autocast():
        return job.adviser.features(x)
