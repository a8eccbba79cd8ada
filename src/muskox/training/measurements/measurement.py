"""The form of a measurement, and what several of them share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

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


@dataclass(frozen=True)
class Measurement(ABC):
    """In the round after `state`.

    One with a `budget_share` is also taken under differential privacy, with noise. There, one image
    must add a length of at most 1 to all its sums together.
    """

    job: Job
    state: State
    budget_share: ClassVar[float] = 0
    last_rounds: ClassVar[int] = 0  # in each of which it is due, if it waits for the end
    by_class: ClassVar[tuple[str, ...]] = ("images",)  # its sums, unless it has its own `zeros`

    @abstractmethod
    def is_due(self) -> bool: ...

    def zeros(self) -> Tensors:
        return {name: torch.zeros(self.job.model.classes) for name in self.by_class}

    @abstractmethod
    def add_up(self, sums: Tensors, task: Task, model: Classifier) -> Iterator[None]:
        """Adds one client's images to `sums`, and pauses after each batch."""

    @abstractmethod
    def conclude(self, sums: Tensors) -> Tensors:
        """Entries for `State.pooled`, from all the clients' sums in float64."""

    @property
    def noise(self) -> float:
        """The deviation that each client adds to each of its sums."""
        if not (privacy := self.job.settings.privacy).adds_noise:
            return 0
        whole = find_gaussian_noise(float(privacy.epsilon), privacy.delta)
        return whole / math.sqrt(self.budget_share)

    def training_images(self, task: Task, most: float) -> Images:
        return self.sample(replace(self.job.shard(task), labels=self.job.labels(task)), most)

    def training_batches(self, task: Task, most: float) -> Iterator[tuple[Tensor, Tensor]]:
        return self.training_images(task, most).batches(_BATCH, self.job.device)

    def validation_batches(self, task: Task) -> Iterator[tuple[Tensor, Tensor]]:
        if every := self.job.validation:
            own = every[task.client if len(every) > 1 else 0]
            yield from self.sample(own, _MOST_VALIDATED).batches(_BATCH, self.job.device)

    def sample(self, images: Images, most: float) -> Images:
        """A client's part of `most` images. Where it has more, its commonest classes give way."""
        part = most / self.job.settings.clients
        if self.job.settings.privacy.adds_noise:  # by a lot each, so that none pushes another out
            rows = dp_sgd.pick_one_each(self.job.list_units(images))
            return images.take(rows[dp_sgd.poisson_sample(len(rows), part / len(rows))])
        labels = images.labels.cpu()
        order = labels.argsort(stable=True)
        ranks = torch.arange(len(labels)) - torch.searchsorted(labels[order], labels[order])
        chosen = order[ranks.argsort(stable=True)][: math.ceil(min(part, len(labels)))]
        return images.take(chosen.to(images.rows.device))


def count_by_class(sums: Tensors, labels: Tensor, **marks: Tensor) -> None:
    """Adds each image to `images`, and its marks to the sums of those names."""
    for name, values in {"images": torch.ones_like(labels), **marks}.items():
        sums[name].index_add_(0, labels, values.float())


def feature_zeros(classes: int, width: int) -> Tensors:
    """The sums that give each class's mean, and the covariance."""
    shapes = {"images": [classes], "features": [classes, width], "products": [width, width]}
    return {name: torch.zeros(shape) for name, shape in shapes.items()}


def add_features(sums: Tensors, features: Tensor, labels: Tensor) -> None:
    count_by_class(sums, labels, features=features)
    sums["products"].addmm_(features.T, features)


def find_moments(sums: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    """From those: each class's images and mean, and the scatter about those means."""
    counts = sums["images"].clamp(min=0)
    means = sums["features"] / counts.clamp(min=1)[:, None]
    return counts, means, sums["products"] - (means.T * counts) @ means
