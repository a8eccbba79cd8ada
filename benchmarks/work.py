"""The work that every contender is given. Nothing here imports muskox."""

from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Work:
    """muskox reads the recipe, data and settings. The rest is what they come to, for the others."""

    recipe: str
    data: str
    settings: dict[str, Any]

    device: str
    rounds: int
    model: str
    shape: list[int]
    widths: list[int]
    classes: int
    shard_sizes: list[int]
    batch_size: int
    lr: float
    eps: float
    step: float
    steps: int
    random_start: bool
    alpha: float
    beta: float
    temperature: float
    weights_file: str
    images_file: str

    @property
    def images(self) -> int:
        return sum(self.shard_sizes)

    def first_weights(self) -> Tensors:
        return load_file(self.weights_file)

    def shards(self) -> list[tuple[Tensor, Tensor]]:
        """Each client's float images and labels, on the device."""
        stored = load_file(self.images_file, self.device)
        x, y = stored["pixels"].float().div_(255), stored["labels"]
        return list(zip(x.split(self.shard_sizes), y.split(self.shard_sizes), strict=True))
