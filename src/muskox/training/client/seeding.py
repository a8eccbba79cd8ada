"""Seeding the global generators for a step that may draw from them, as a plug-in's may."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from muskox import rng
from muskox.training.job import Job


class GlobalSeeder:
    """Seeds steps only once a method has been seen to draw, since seeded steps hold a lock.

    It watches the first step of each kind, such as clean or attacked, in each client's round.
    """

    def __init__(self, job: Job) -> None:
        self._device, self._may_draw = job.device, not job.capturable
        # On a CPU, `TrainingView` seeds the model's own draws, pass by pass.
        self._draws = job.device.type != "cpu" and job.model.has_randomness
        self._watched: set[object] = set()

    def reset(self) -> None:
        self._watched.clear()

    @contextmanager
    def seed(self, seed: int, position: int | str, kind: object) -> Iterator[None]:
        is_watched = self._may_draw and not self._draws and kind not in self._watched
        if not (self._draws or is_watched):
            yield
            return
        self._watched.add(kind)
        with rng.fork_all(rng.derive(seed, "step", position), self._device):
            before = self._states() if is_watched else None
            yield
            self._draws = self._draws or before != self._states()

    def _states(self) -> object:
        numpy = np.random.get_state(legacy=False)["state"]
        python = random.getstate()
        return rng.global_state(self._device), numpy["key"].tobytes(), numpy["pos"], python
