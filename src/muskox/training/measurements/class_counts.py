"""The federation's images by class. Under Muon, their prior replaces each client's own."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from muskox.models.classifier import Classifier
from muskox.state import CLASS_COUNTS, State, Task, Tensors
from muskox.training.job import Job
from muskox.training.measurements.measurement import count_by_class, find_noise, sample_units


class ClassCounts:
    """A masked federation has no other way to the classes' prevalence."""

    budget_share = 0.02

    def is_due(self, job: Job, state: State) -> bool:
        is_masked = job.settings.privacy.masks and job.settings.data.labelled
        return (job.settings.shares_prior or is_masked) and CLASS_COUNTS not in state.pooled

    def zeros(self, job: Job) -> Tensors:
        return {"images": torch.zeros(job.model.classes)}

    def add_up(
        self, sums: Tensors, job: Job, state: State, task: Task, model: Classifier
    ) -> Iterator[None]:
        images = sample_units(job, replace(job.shard(task), labels=job.labels(task)))
        count_by_class(sums["images"], images.labels)
        yield

    def conclude(self, sums: Tensors, job: Job, state: State) -> Tensors:
        # A count below the noise is unknown, and a prior of nearly 0 would favour its class wildly.
        noise = find_noise(job, self) * job.settings.clients**0.5
        return {CLASS_COUNTS: sums["images"].clamp(min=noise)}
