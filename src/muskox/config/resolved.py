"""The settings of a run once its data is known. Nothing that decides its weights is `auto`."""

import math
from collections.abc import Sequence
from typing import Literal

from muskox.config import settings


class ResolvedData(settings.DataSettings):
    channels: int
    pad: bool
    window: list[float | Literal["own"]] | Literal["none"]


class ResolvedModel(settings.ModelSettings):
    pretrained: bool
    widths: list[int]
    small_stem: bool
    mean: list[float]
    std: list[float]
    enlarge: float
    patch: int
    stages: int
    config: str

    def enlarge_size(self, size: Sequence[int]) -> list[int]:
        """The height and width that the network sees."""
        sides = (max(1, round(side * self.enlarge)) for side in size)
        return [math.ceil(side / self.patch) * self.patch for side in sides]


class ResolvedTraining(settings.TrainingSettings):
    lr: float
    weight_decay: float
    epochs: int
    fraction: float
    shift: int
    dim: float


class ResolvedAttack(settings.AttackSettings):
    eps: float
    steps: int
    step: float
    ramp: int
    lower: bool


class ResolvedSchedule(settings.ScheduleSettings):
    sampled: int | Literal["all"]


class ResolvedCorruption(settings.CorruptionSettings):
    strength: float


class Resolved(settings.Settings):
    clients: int
    image_size: list[int]
    workers: int
    threads: int

    data: ResolvedData
    model: ResolvedModel
    training: ResolvedTraining
    attack: ResolvedAttack
    schedule: ResolvedSchedule
    corruption: ResolvedCorruption

    @property
    def input_shape(self) -> tuple[int, int, int]:
        height, width = self.image_size
        return self.data.channels, height, width
