"""All 16 bits of a PNG or TIFF with several bands, of which Pillow keeps the high 8."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def is_deep_colour(image: Image.Image) -> bool:
    """Pillow tells only until the image is loaded."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return isinstance(mode, str) and bool(re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", mode))


def read(path: Path, kind: str | None) -> NDArray[np.uint16]:
    """[H,W] or [H,W,3], as stored and without any further band. `kind` is Pillow's format."""
    import imagecodecs
    import tifffile

    if kind == "PNG":
        values = imagecodecs.png_decode(path.read_bytes())
    else:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            values = np.moveaxis(page.asarray(maxworkers=1), page.axes.index("S"), -1)
    return values[..., 0] if values.shape[-1] == 2 else values[..., :3]
