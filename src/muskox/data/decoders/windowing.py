"""Pictures of over 8 bits, and the window of values that becomes black to white."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muskox.errors import counted
from muskox.events import warn

Window = tuple[float, float]
_DEPTHS = (8, 10, 12, 14, 16, 32)
_DIM = 1 / 8  # of the window, which leaves a picture 32 grey levels


def from_setting(value: Sequence[float] | str) -> Window | None:
    return None if isinstance(value, str) else (value[0], value[1])


def show(window: Window) -> str:
    return f"{window[0]:g} to {window[1]:g}"


def span(values: NDArray[Any]) -> Window:
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise ValueError("it holds NaN or infinite values")
    return low, high


def nominal(values: Window, *, is_float: bool = False) -> Window:
    """The range of the depth that holds these values, which the next picture will fit too."""
    low, high = values
    if is_float and 0 <= low <= high <= 1:
        return 0, 1
    top = next((2**bits - 1 for bits in _DEPTHS if high < 2**bits), high)
    return (0 if low >= 0 else -(2 ** math.ceil(math.log2(-low)))), top


def widest(windows: Iterable[Window | None]) -> Window | None:
    found = [each for each in windows if each]
    return (min(low for low, _ in found), max(high for _, high in found)) if found else None


def to_unit(values: NDArray[Any], window: Window) -> NDArray[np.float32]:
    low, high = window
    unit = values.astype(np.float32)
    unit -= np.float32(low)
    unit /= np.float32(high - low)
    return unit.clip(0, 1, out=unit)


def warn_of_flat(spans: dict[str, Window], window: Window) -> None:
    """`spans` has the lowest and highest value of some deep pictures, by name."""
    low, high = window
    flat = [n for n, (a, b) in spans.items() if min(b, high) - max(a, low) < _DIM * (high - low)]
    if 4 * len(flat) > len(spans):
        brightest = max(spans, key=lambda name: spans[name][1])
        warn(
            f"{len(flat):,} of {counted(len(spans), 'deep picture')} that were checked fill under "
            f"an eighth of the window, {show(window)}, and lose their contrast. {flat[0]} runs "
            f"from {show(spans[flat[0]])}, and the brightest, {brightest}, from "
            f"{show(spans[brightest])}. Set data.window, or bring the pictures to one scale."
        )
