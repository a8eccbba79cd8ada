"""Cutting a face out so that its eyes, nose and mouth always land in the same places.

Training crops and the door's crops both come from here. A change makes every gallery and every
trained model stale, so it needs a new gallery format.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from muskox.config.values import CROP_SIDE

SIDE = CROP_SIDE
# The eyes, the nose and the corners of the mouth, as x + iy: ArcFace's layout, made symmetric.
LANDMARKS = np.array([38.4 + 51.6j, 73.6 + 51.6j, 56 + 71.7j, 41.4 + 92.3j, 70.6 + 92.3j])
_WHITE = 235
_MOST_GAIN = 10

Points = NDArray[np.complex128]


@dataclass(frozen=True)
class CropLayout:
    """The square crop that a model takes, and where the five landmarks lie in it."""

    side: int
    landmarks: tuple[complex, ...]


DEFAULT_LAYOUT = CropLayout(SIDE, tuple(LANDMARKS))


def align(
    photo: Image.Image, landmarks: Points, layout: CropLayout = DEFAULT_LAYOUT
) -> Image.Image:
    """An RGB crop. The photo's edge pixels fill whatever lies outside it."""
    crop = warp(photo, landmarks, layout)
    quarter = crop.width // 4
    face = crop.crop((quarter, quarter, crop.width - quarter, crop.height))
    return brighten(crop, exposure(face))


def warp(photo: Image.Image, landmarks: Points, layout: CropLayout) -> Image.Image:
    size = layout.side
    # With points as complex numbers, the best turn, zoom and shift is a straight-line fit.
    step, origin = np.polyfit(np.array(layout.landmarks), landmarks, 1)
    centre, reach = origin + step * size * (0.5 + 0.5j), math.ceil(abs(step) * size * 0.75)
    left, top = round(centre.real) - reach, round(centre.imag) - reach
    region = _square(photo, left, top, 2 * reach)
    if abs(step) > 1:  # `transform` does not filter, so it would alias a large face
        side = round(region.width / abs(step))
        region = region.resize((side, side), Image.Resampling.BICUBIC)
    shrink = region.width / (2 * reach)
    step, origin = step * shrink, (origin - complex(left, top)) * shrink
    matrix = (step.real, -step.imag, origin.real, step.imag, step.real, origin.imag)
    return region.transform((size, size), Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)


def exposure(image: Image.Image, share: float = 0.99, level: int = _WHITE) -> float:
    """The gain that lifts the pixel that is brighter than `share` of the rest to `level`."""
    counts = np.reshape(image.histogram(), (3, 256)).cumsum(axis=1)
    now = max(int(np.searchsorted(band, share * band[-1])) for band in counts)
    return min(_MOST_GAIN, level / max(1, now))


def brighten(image: Image.Image, gain: float) -> Image.Image:
    return image.point(lambda value: min(255, round(value * gain))) if gain > 1 else image


def _square(photo: Image.Image, left: int, top: int, side: int) -> Image.Image:
    rows = np.arange(top, top + side).clip(0, photo.height - 1)
    columns = np.arange(left, left + side).clip(0, photo.width - 1)
    box = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
    inside = np.asarray(photo.crop(box))
    return Image.fromarray(inside.take(rows - rows[0], axis=0).take(columns - columns[0], axis=1))
