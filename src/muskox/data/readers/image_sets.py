"""Images from Python or from an array file, in sets that share a part, such as x_train."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image

from muskox.data import transforms
from muskox.data.decoders import image_files, windowing
from muskox.data.decoders.windowing import Window
from muskox.data.images import Part, Shape, View, at_once
from muskox.data.readers import array_checks
from muskox.data.readers.array_checks import Array

if TYPE_CHECKING:
    from muskox.data.readers.torch_datasets import ItemReader


@dataclass(frozen=True)
class ImageSet:
    name: str  # as the user knows it
    part: Part
    pixels: "Block | ItemReader"
    labels: Array | None
    sites: Array | None = None
    groups: Array | None = None
    class_names: list[str] | None = None


class Block:
    """One array of images."""

    is_uniform = True

    def __init__(self, name: str, x: Array, *, has_window: bool) -> None:
        self._x = x = array_checks.channels_first(name, x)
        self.window = find_window(x, has_window=has_window)  # if they are deep
        if not self.window:
            array_checks.check_range(name, x)
        self.shape: Shape = (x.shape[1], x.shape[2], x.shape[3])
        self.held_bytes = x.nbytes  # what they take in memory already

    def __len__(self) -> int:
        return len(self._x)

    def fit(self, view: View) -> Iterator[Array]:
        step = at_once(max((view.channels, *view.size), self.shape, key=math.prod), len(self))
        # A dark test part is as deep as its training part.
        is_deep = self.window or (view.window and may_be_deep(self._x))
        view = view._replace(window=(view.window or self.window) if is_deep else None)
        for at in range(0, len(self), step):
            yield from fit(self._x[at : at + step], view)


def may_be_deep(x: Array) -> bool:
    return x.dtype.kind in "iu" and x.itemsize > 1


def find_window(x: Array, *, has_window: bool) -> Window | None:
    """Floats outside [0, 1] may be normalised, so only a `data.window` makes them deep."""
    if not (may_be_deep(x) or (x.dtype.kind == "f" and has_window and np.isfinite(x).all())):
        return None
    low, high = windowing.span(x)
    white = 1 + array_checks.ROUNDING if x.dtype.kind == "f" else 255
    return windowing.nominal(x) if low < -array_checks.ROUNDING or high > white else None


def fit(x: Array, view: View) -> Array:
    channels, size, window, frame = view
    fills = image_files.fit_inside((x.shape[3], x.shape[2]), size) == size[::-1]
    if frame and not (frame == "pad" and fills):
        full = fit(x, View(3, (x.shape[2], x.shape[3]), window)).transpose(0, 2, 3, 1)
        images = map(Image.fromarray, full)
        return np.stack([image_files.decode(i, channels, size, None, frame) for i in images])
    unit = torch.from_numpy(windowing.to_unit(x, window) if window else x.astype(np.float32))
    if x.dtype.kind in "iu" and not window:
        unit /= 255
    resized = transforms.resize(transforms.with_channels(unit, channels), size)
    return (resized * 255).round_().to(torch.uint8).numpy()
