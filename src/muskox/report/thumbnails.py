"""Arrays as pictures that sit inside the page."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from muskox.report.reported_run import Examples

_LONGEST_SIDE = 224


@dataclass(frozen=True)
class GalleryRow:
    clean: str
    perturbation: str
    attacked: str
    label: str
    before: str
    after: str


@dataclass(frozen=True)
class Gallery:
    rows: list[GalleryRow]
    gain: float
    pixelated: bool


def build_gallery(examples: Examples, classes: list[str]) -> Gallery:
    change = examples.attacked - examples.clean
    # One gain for all, under which the largest change just reaches black or white.
    gain = 0.5 / (float(np.abs(change).max()) or 0.5)
    rows = [
        GalleryRow(
            encode_pixels(examples.clean[row]),
            encode_pixels(0.5 + gain * change[row]),
            encode_pixels(examples.attacked[row]),
            *(classes[each[row]] for each in (examples.labels, examples.before, examples.after)),
        )
        for row in range(len(examples.labels))
    ]
    return Gallery(rows, gain, pixelated=max(change.shape[-2:]) <= _LONGEST_SIDE // 2)


def encode_png(image: Image.Image) -> str:
    saved = io.BytesIO()
    image.save(saved, "PNG")
    return "data:image/png;base64," + base64.b64encode(saved.getvalue()).decode()


def encode_pixels(pixels: NDArray[np.floating]) -> str:
    levels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0])
    # Smoothing would average the perturbation away.
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    return encode_png(image)
