"""Statistics of a model's training images, and its calibration. It needs no PyTorch."""

import numpy as np
from numpy.typing import NDArray

from muskox.documents import Record

_LIGHT_MARGIN, _CONTRAST_FACTOR = 0.05, 1.5


class Population(Record):
    """`softmax(logits / temperature + shift)` are probabilities at this prevalence."""

    prevalence: list[float]
    temperature: float = 1.0
    shift: list[float]
    brightness: tuple[float, float] | None = None  # the range of the images' means
    contrast: tuple[float, float] | None = None  # and of their deviations

    def shift_for(self, prevalence: NDArray[np.float64]) -> NDArray[np.float64]:
        """By Bayes' rule, where the classes have this `prevalence`."""
        moved: NDArray[np.float64] = np.log(prevalence) - np.log(self.prevalence) + self.shift
        return moved

    def how_unlike(self, pixels: NDArray[np.uint8]) -> str | None:
        """How an image is outside the range of the training images, if it is."""
        if self.brightness is None or self.contrast is None:
            return None
        mean, deviation = pixels.mean() / 255, pixels.std() / 255
        (darkest, brightest), (flattest, harshest) = self.brightness, self.contrast
        signs = {
            "darker": mean < max(darkest - _LIGHT_MARGIN, darkest / 2),
            "brighter": mean > min(brightest + _LIGHT_MARGIN, (1 + brightest) / 2),
            "flatter": deviation < flattest / _CONTRAST_FACTOR,
            "harsher": deviation > harshest * _CONTRAST_FACTOR,
        }
        return next((word for word, is_so in signs.items() if is_so), None)
