"""The points of the learning curves. They choose nothing, and change nothing in training."""

from dataclasses import dataclass
from functools import cached_property

import torch

from muskox import cpu, machine, rng
from muskox.attacks.scoring.threat import Threat, pgd
from muskox.data.images import Images
from muskox.evaluation.runs.held_out import HeldOut
from muskox.models.classifier import Classifier
from muskox.state import State
from muskox.store.records import Point
from muskox.training import server_step
from muskox.training.job import Job

_CLEAN_IMAGES = 1000
_ATTACKED_IMAGES = 200
_STEPS = 5


def count_passes(watched: HeldOut) -> int:
    """Of one image through the model, for one point."""
    images = len(watched.images)
    return min(images, _CLEAN_IMAGES) + (2 * _STEPS + 1) * min(images, _ATTACKED_IMAGES)


@dataclass(frozen=True)
class LearningCurves:
    job: Job
    watched: HeldOut | None

    def point(self, state: State) -> Point:
        if self.watched is None:
            return Point()
        self._model.load_state_dict(server_step.model_weights(state), strict=False)
        self._model.eval()
        images = self.watched.images
        with rng.fork(0, self.job.device), machine.threads(cpu.cores()), self.job.autocast():
            return Point(
                on=self.watched.name,
                clean=self._accuracy(images.take(slice(_CLEAN_IMAGES)), share=0),
                pgd=self._accuracy(images.take(slice(_ATTACKED_IMAGES)), share=state.eps_share),
            )

    @cached_property
    def _model(self) -> Classifier:
        return self.job.copy_model(tuned=True).requires_grad_(False)

    def _accuracy(self, images: Images, *, share: float) -> float:
        """Under this share of eps."""
        settings, model, right = self.job.settings, self._model, 0
        norm, eps = self.job.attack.threat or ("linf", settings.attack.eps)
        # A pretrained network's activations would take as much memory as all the clients'.
        size = max(settings.training.batch_size, 1 if settings.model.pretrained else 64)
        for x, y in images.batches(size, self.job.device):
            if share:
                x = pgd(model, x, y, Threat(eps * share, norm), steps=_STEPS, stride=0.4)
            with torch.no_grad():
                right += int((model(x).argmax(1) == y).sum())
        return right / len(images)
