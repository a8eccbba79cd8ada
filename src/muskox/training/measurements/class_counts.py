"""The federation's images by class. Under Muon, their prior replaces each client's own."""

import math
from collections.abc import Iterator

from muskox.models.classifier import Classifier
from muskox.state import CLASS_COUNTS, Task, Tensors
from muskox.training.measurements.measurement import Measurement, count_by_class


class ClassCounts(Measurement):
    """A masked federation has no other way to the classes' prevalence."""

    budget_share = 0.02

    def is_due(self) -> bool:
        settings = self.job.settings
        is_masked = settings.privacy.masks and settings.data.labelled
        return (settings.shares_prior or is_masked) and CLASS_COUNTS not in self.state.pooled

    def add_up(self, sums: Tensors, task: Task, model: Classifier) -> Iterator[None]:
        count_by_class(sums, self.training_images(task, math.inf).labels)
        yield

    def conclude(self, sums: Tensors) -> Tensors:
        # A count below the noise is unknown, and a prior of nearly 0 would favour its class wildly.
        return {CLASS_COUNTS: sums["images"].clamp(min=self.noise * self.job.settings.clients**0.5)}
