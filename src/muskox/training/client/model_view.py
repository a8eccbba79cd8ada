"""The model as an objective sees it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from muskox import rng
from muskox.methods.objectives._terms import log_prior
from muskox.models.classifier import Classifier
from muskox.training.job import Job


class TrainingView:
    """Runs the model in the run's precision. It gives float32, plus the prior if `calibrated`."""

    def __init__(self, model: Classifier, job: Job, *, calibrated: bool) -> None:
        self.model, self._job, self._calibrated = model, job, calibrated
        self._log_prior = torch.zeros(model.classes, device=job.device)
        self._seed = 0

    def start(self, prior: Tensor, seed: int) -> None:
        self._log_prior.copy_(log_prior(prior))
        self._seed = seed

    def __call__(self, x: Tensor) -> Tensor:
        with self._seed_and_autocast():
            return self._calibrate(self.model(x))

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with self._seed_and_autocast():
            features, logits = self.model.features_and_logits(x)
        return features.float(), self._calibrate(logits)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return self.model.named_parameters()

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self.model.named_buffers()

    def _calibrate(self, logits: Tensor) -> Tensor:
        return logits.float() + self._log_prior if self._calibrated else logits.float()

    @contextmanager
    def _seed_and_autocast(self) -> Iterator[None]:
        # Dropout draws from the global generator, which clients on other threads share.
        seeded = self._job.device.type == "cpu" and self.model.is_random()
        if seeded:
            self._seed = rng.derive(self._seed, "model")
        with rng.fork(self._seed) if seeded else nullcontext(), self._job.autocast():
            yield
