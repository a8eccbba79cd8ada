"""Square's search under L-infinity (Andriushchenko et al., 2020), with the library's proposals.

It does not ask the model about one that cannot win: a square that the image has already, or that it
was refused since it last changed. On small grey images those are a third of all.
"""

import math
from typing import Any

import torch
from torch import Tensor


def search_squares(square: Any, x: Tensor, y: Tensor) -> tuple[None, Tensor]:
    """In place of `attack_single_run` of `pyautoattack`'s `square`."""
    (images, channels, height, width), eps = x.shape, square.eps
    low, high = (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)
    best = torch.where(square.random_choice([images, channels, 1, width]) > 0, high, low)
    margin, loss = square.margin_and_loss(best, y)
    changed_at, proposed_at = torch.zeros_like(y), dict[tuple[int, ...], int]()
    for query in range(square.n_queries):
        if not (is_open := margin > 0).any():
            break
        side = round(math.sqrt(square.p_selection(query) * height * width))
        side = min(max(side, 1), height, width)
        top, left = (int(square.random_int(0, length - side)) for length in (height, width))
        is_up = square.random_choice([channels, 1, 1]) > 0
        window = (..., slice(top, top + side), slice(left, left + side))
        painted = torch.where(is_up, high[window], low[window])
        proposal = side, top, left, *is_up.flatten().tolist()
        is_open &= changed_at > proposed_at.get(proposal, -1)
        proposed_at[proposal] = query
        if not len(rows := (is_open & (painted != best[window]).any((1, 2, 3))).nonzero()[:, 0]):
            continue
        tried = best.index_select(0, rows)
        tried[window] = painted[rows]
        new_margin, new_loss = square.margin_and_loss(tried, y[rows])
        if len(won := ((new_loss < loss[rows]) | (new_margin <= 0)).nonzero()[:, 0]):
            rows = rows[won]
            best[rows], margin[rows], loss[rows] = tried[won], new_margin[won], new_loss[won]
            changed_at[rows] = query
    return None, best
