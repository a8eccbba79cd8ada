"""Arrays as pictures that sit inside the page."""

import base64
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

LONGEST_SIDE = 224


def encode_png(image: Image.Image) -> str:
    saved = io.BytesIO()
    image.save(saved, "PNG")
    return "data:image/png;base64," + base64.b64encode(saved.getvalue()).decode()


def encode_pixels(pixels: NDArray[np.floating]) -> str:
    levels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0])
    # Smoothing would average the perturbation away.
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    return encode_png(image)
