"""All 16 bits of a PNG or TIFF with several bands, of which Pillow keeps the high 8."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_WIDE = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_OTHER_END = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def raw_mode(image: Image.Image) -> re.Match[str] | None:
    """It must be asked before the image is loaded."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return _WIDE.fullmatch(mode) if isinstance(mode, str) else None


def values(opened: Callable[[], AbstractContextManager[Any]]) -> NDArray[np.uint16]:
    """[H,W] or [H,W,3]. Decoded as if its bytes were in the other order, it gives the low ones."""

    def decoded(mode: str) -> NDArray[np.uint16]:
        with opened() as image:
            image.tile = [
                tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
                for tile in image.tile
            ]
            return np.asarray(image).astype(np.uint16)

    with opened() as image:
        found = raw_mode(image)
    assert found is not None
    if found[1] == "LA":  # its four bytes fit the four bands
        both = decoded("RGBA")
        return (both[..., 0] << 8 | both[..., 1]).astype(np.uint16)
    high, low = decoded(found[0]), decoded(f"{found[1]};16{_OTHER_END[found[2]]}")
    return (high << 8 | low)[..., :3].astype(np.uint16)
