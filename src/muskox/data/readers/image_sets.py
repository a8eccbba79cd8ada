"""Images from Python or from an array file, in sets that share a part, such as x_train."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from muskox.data import transforms
from muskox.data.decoders import windowing
from muskox.data.decoders.windowing import Window
from muskox.data.images import Part, Shape, at_once
from muskox.data.readers import array_checks
from muskox.data.readers.array_checks import Array


class Pixels(Protocol):
    shape: Shape  # of a typical image
    is_uniform: bool
    window: Window | None  # the one that suits them, if they are deep
    held_bytes: int  # what they take in memory already

    def __len__(self) -> int: ...

    def fit(self, shape: Shape, window: Window | None) -> Iterator[Tensor]:
        """uint8 of this shape, a few at a time."""

    def content(self) -> Iterator[bytes]:
        """All that tells them from others."""


@dataclass(frozen=True)
class ImageSet:
    name: str  # as the user knows it
    part: Part
    pixels: Pixels
    labels: Array | None
    sites: Array | None = None
    groups: Array | None = None
    class_names: list[str] | None = None


class Block:
    """One array of images."""

    is_uniform = True

    def __init__(self, name: str, x: Array, *, has_window: bool) -> None:
        self._x = x = array_checks.channels_first(name, x)
        self.window = find_window(x, has_window=has_window)
        if not self.window:
            array_checks.check_range(name, x)
        self.shape: Shape = (x.shape[1], x.shape[2], x.shape[3])
        self.held_bytes = x.nbytes

    def __len__(self) -> int:
        return len(self._x)

    def fit(self, shape: Shape, window: Window | None) -> Iterator[Tensor]:
        step = at_once(max(shape, self.shape, key=math.prod), len(self))
        # A dark test part is as deep as its training part.
        is_deep = self.window or (window and may_be_deep(self._x))
        for at in range(0, len(self), step):
            yield fit(self._x[at : at + step], shape, (window or self.window) if is_deep else None)

    def content(self) -> Iterator[bytes]:
        yield repr((self._x.shape, self._x.dtype.str)).encode()
        step = at_once(self.shape)
        yield from (self._x[at : at + step].tobytes() for at in range(0, len(self), step))


def may_be_deep(x: Array) -> bool:
    return x.dtype.kind in "iu" and x.itemsize > 1


def find_window(x: Array, *, has_window: bool) -> Window | None:
    """Floats outside [0, 1] may be normalised, so only a `data.window` makes them deep."""
    if not (may_be_deep(x) or (x.dtype.kind == "f" and has_window and np.isfinite(x).all())):
        return None
    low, high = windowing.span(x)
    white = 1 + array_checks.ROUNDING if x.dtype.kind == "f" else 255
    return windowing.nominal((low, high)) if low < -array_checks.ROUNDING or high > white else None


def fit(x: Array, shape: Shape, window: Window | None) -> Tensor:
    unit = torch.from_numpy(windowing.to_unit(x, window) if window else x.astype(np.float32))
    if x.dtype.kind in "iu" and not window:
        unit /= 255
    resized = transforms.resize(transforms.with_channels(unit, shape[0]), shape[1:])
    return (resized * 255).round_().to(torch.uint8)
