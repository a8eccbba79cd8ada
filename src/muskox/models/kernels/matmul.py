"""The inner loop of a matrix product, in float32 or, at twice the rate, in pairs of int16.

For int16, each row and each column is scaled to a length of `LONGEST`, so no sum can overflow.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from muskox.models.kernels import vectors
from muskox.models.kernels.vectors import LANES, broadcast, kernel, load, store

PANEL, ROWS = 2 * LANES, vectors.REGISTERS * 3 // 8  # columns and rows, summed in registers
LONGEST = 32_700.0
BOOST = 2.0**32  # before squaring, or a confident model's gradient would have no length
_SUMS = 2 * ROWS
_TERMS = [(2 * row + half, row, half) for row in range(ROWS) for half in (0, 1)]
_add_floats, _add_pairs = vectors.products(_TERMS), vectors.products(_TERMS, of_pairs=True)


def arrange(weight: Tensor, *, is_rough: bool) -> tuple[Tensor, Tensor]:
    """[output, input, ...] as [panel, tap, the rest], and the unit that each output is in."""
    outputs, inputs = weight.shape[:2]
    lengths = torch.linalg.vector_norm(weight, 2, [*range(1, weight.ndim)], True).clamp(min=1e-30)
    units = lengths / LONGEST if is_rough else lengths.new_ones(lengths.shape)
    split = (weight / units).reshape(outputs // PANEL, PANEL, inputs // PANEL, 2, LANES, -1)
    order = (0, 5, 2, 4, 1, 3) if is_rough else (0, 5, 2, 3, 4, 1)
    return split.permute(order).flatten(2), units.flatten()


@kernel
def find_unit(scratch: Any, at: int, squares: Any) -> float:
    """Of a row, from two vectors of its boosted squares. It overwrites two floats at `at`."""
    vectors.store_totals(scratch, at, 1, squares)
    return float(np.sqrt(scratch[at] + scratch[at + 1] + 1e-30) / (BOOST * LONGEST))


@kernel
def put(scratch: Any, at: int, step: int, low: Any, high: Any, scale: float, is_rough: int) -> None:
    """Stores a panel's two halves, as `multiply` reads them."""
    if is_rough:
        store(scratch, at, step, vectors.to_pairs(low * scale, high * scale))
    else:
        store(scratch, at, step, low)
        store(scratch, at + ROWS * LANES, step, high)


@kernel
def multiply(
    scratch: Any, at: int, to: int, weights: Any, panel: int, depth: int, is_rough: int
) -> None:
    """The rows lie at `at` as [depth / LANES, ROWS, LANES]. The sums go to `to`."""
    sums = vectors.zeros(_SUMS)
    for k in range(depth if is_rough else 0):
        rows = broadcast(scratch, at + (k & -LANES) * (ROWS - 1) + k, LANES, ROWS)
        sums = _add_pairs(sums, rows, load(weights, panel + k * PANEL, LANES, 2))
    for k in range(0 if is_rough else depth):
        rows = broadcast(scratch, at + (k & -LANES) * (ROWS - 1) + k, LANES, ROWS)
        sums = _add_floats(sums, rows, load(weights, panel + k * PANEL, LANES, 2))
    store(scratch, to, LANES, sums)
