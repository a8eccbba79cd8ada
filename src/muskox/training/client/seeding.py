"""Seeding the global generators for a step that may draw from them, as a plug-in's may."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from muskox import rng


class GlobalDraws:
    """Seeded steps take turns, so only those of a method that has been seen to draw are seeded.

    The first clean and the first attacked step of each client's round are watched for that.
    """

    def __init__(self, device: torch.device, *, known: bool, possible: bool) -> None:
        self._device, self._known, self._possible = device, known, possible
        self._watched: set[object] = set()

    def forget_round(self) -> None:
        self._watched.clear()

    @contextmanager
    def seeded(self, seed: int, position: int | str, kind: object) -> Iterator[None]:
        watching = self._possible and not self._known and kind not in self._watched
        if not (self._known or watching):
            yield
            return
        self._watched.add(kind)
        seed = rng.derive(seed, "step", position)
        with rng.borrowed(seed, self._device), rng.python_borrowed(seed):
            before = self._states() if watching else None
            yield
            self._known = self._known or before != self._states()

    def _states(self) -> object:
        numpy = np.random.get_state(legacy=False)["state"]
        python = random.getstate()
        return rng.global_state(self._device), numpy["key"].tobytes(), numpy["pos"], python
