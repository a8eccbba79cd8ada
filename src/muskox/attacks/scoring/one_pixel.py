"""One-Pixel (Su et al., 2019): differential evolution over a few pixels' places and colours."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import OptimizeResult, differential_evolution
from torch import Tensor

from muskox.attacks.gradient.loop import Network
from muskox.attacks.gradient.losses import margins

_POPULATION, _GENERATIONS = 400, 100  # as in the paper


def attack(model: Network, x: Tensor, y: Tensor, pixels: int, batch_size: int, seed: int) -> Tensor:
    pairs = zip(x, y, strict=True)
    return torch.stack([_evolve(model, *pair, pixels, batch_size, seed) for pair in pairs])


def _evolve(
    model: Network, image: Tensor, label: Tensor, pixels: int, batch_size: int, seed: int
) -> Tensor:
    channels, height, width = image.shape
    genes = pixels * (2 + channels)

    def paint(population: NDArray[np.float64]) -> Tensor:
        values = torch.from_numpy(population.T).to(image).view(-1, pixels, 2 + channels)
        images, every = image.repeat(len(values), 1, 1, 1), torch.arange(len(values))
        for pixel in values.unbind(1):
            row = (pixel[:, 0] * height).long().clamp(max=height - 1)
            column = (pixel[:, 1] * width).long().clamp(max=width - 1)
            images[every, :, row, column] = pixel[:, 2:]
        return images

    def lead(population: NDArray[np.float64]) -> NDArray[np.float64]:
        parts = np.array_split(population, -(-population.shape[1] // batch_size), axis=1)
        logits = torch.cat([model(paint(np.ascontiguousarray(part))) for part in parts])
        return -margins(logits, label.expand(len(logits))).cpu().double().numpy()

    def is_broken(intermediate_result: OptimizeResult) -> bool:  # SciPy goes by this name
        return bool(intermediate_result.fun < 0)

    randomness = np.random.default_rng(seed)
    best = differential_evolution(
        lead,
        [(0, 1)] * genes,
        strategy="rand1bin",
        maxiter=_GENERATIONS,
        init=randomness.random((_POPULATION, genes)),
        mutation=0.5,
        recombination=1,
        tol=0,
        polish=False,
        callback=is_broken,
        vectorized=True,
        updating="deferred",
        seed=randomness,
    ).x
    return paint(best[:, None])[0]
