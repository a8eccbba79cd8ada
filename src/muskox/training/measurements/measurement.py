"""The form of a measurement, and what several of them share."""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from muskox.data.images import Images
from muskox.models.classifier import Classifier
from muskox.privacy import dp_sgd
from muskox.privacy.accountant import find_gaussian_noise
from muskox.state import State, Task, Tensors
from muskox.training.job import Job

_BATCH = 16
_MOST_VALIDATED = 1000  # images, of all the clients together


class Measurement(Protocol):
    """One with a `budget_share` is also taken under differential privacy, with noise. There, one
    image must add a length of at most 1 to all its sums together.
    """

    def is_due(self, job: Job, state: State) -> bool:
        """Whether the round after `state` takes it."""

    def zeros(self, job: Job) -> Tensors: ...

    def add_up(
        self, sums: Tensors, job: Job, state: State, task: Task, model: Classifier
    ) -> Iterator[None]:
        """Adds one client's images to `sums`, and pauses after each batch."""

    def conclude(self, sums: Tensors, job: Job, state: State) -> Tensors:
        """Entries for `State.pooled`, from all the clients' sums in float64."""


def find_noise(job: Job, measurement: object) -> float:
    """The deviation that each client adds to each of its sums."""
    if not (privacy := job.settings.privacy).adds_noise:
        return 0
    share = getattr(measurement, "budget_share")  # noqa: B009
    return find_gaussian_noise(float(privacy.epsilon), privacy.delta) / math.sqrt(share)


def sample_units(job: Job, images: Images, most: float = math.inf) -> Images:
    """Under differential privacy: about `most` images, by a lot each, and one of each group."""
    if not job.settings.privacy.adds_noise:
        return images
    rows = dp_sgd.pick_one_each(job.list_units(images))
    return images.take(rows[dp_sgd.poisson_sample(len(rows), most / len(rows))])


def balanced_batches(job: Job, images: Images, most: int) -> Iterator[tuple[Tensor, Tensor]]:
    """A client's part of `most` images. Where it has more, its commonest classes give way."""
    if job.settings.privacy.adds_noise:  # where no image may push another out
        return sample_units(job, images, most / job.settings.clients).batches(_BATCH, job.device)
    labels = images.labels.cpu()
    order = labels.argsort(stable=True)
    ranks = torch.arange(len(labels)) - torch.searchsorted(labels[order], labels[order])
    chosen = order[ranks.argsort(stable=True)][: -(-most // job.settings.clients)]
    return images.take(chosen.to(images.rows.device)).batches(_BATCH, job.device)


def validation_batches(job: Job, task: Task) -> Iterator[tuple[Tensor, Tensor]]:
    if job.validation:
        own = job.validation[task.client if len(job.validation) > 1 else 0]
        yield from balanced_batches(job, own, _MOST_VALIDATED)


def count_by_class(totals: Tensor, labels: Tensor, marks: Tensor | None = None) -> None:
    totals.index_add_(0, labels, (torch.ones_like(labels) if marks is None else marks).float())


def feature_zeros(classes: int, width: int) -> Tensors:
    """The sums that give each class's mean, and the covariance."""
    shapes = {"images": [classes], "features": [classes, width], "products": [width, width]}
    return {name: torch.zeros(shape) for name, shape in shapes.items()}


def add_features(sums: Tensors, features: Tensor, labels: Tensor) -> None:
    count_by_class(sums["images"], labels)
    sums["features"].index_add_(0, labels, features)
    sums["products"].addmm_(features.T, features)
