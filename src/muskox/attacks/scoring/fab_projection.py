"""FAB's projection under L-infinity, with no sorting, which took longer than the model did.

Each pixel moves towards the hyperplane by the same length, or as far as [0, 1] lets it. The
distance covered is concave in that length, so Newton's method climbs to it in a few steps.
"""

from typing import Any

import numba
import numpy as np
import torch
from pyautoattack.fab_projections import projection_linf
from torch import Tensor


def project(points: Tensor, normals: Tensor, offsets: Tensor) -> Tensor:
    """Each row's shortest move onto `normal . point = offset`, or else as near as it can get."""
    if not (points.is_cpu and points.dtype == torch.float32):
        moves: Tensor = projection_linf(points, normals, offsets)
        return moves
    moves = torch.empty(points.shape)
    _project(*(each.detach().contiguous().numpy() for each in (points, normals, offsets, moves)))
    return moves


def _project_rows(points: Any, normals: Any, offsets: Any, moves: Any) -> None:
    zero, one = np.float32(0), np.float32(1)
    for row in range(len(points)):
        point, normal, room, gap = points[row], normals[row], moves[row], -float(offsets[row])
        for k in range(len(point)):
            gap += np.float64(normal[k]) * point[k]
        side, length, fewest = one if gap >= 0 else -one, zero, len(point) + 1
        for k in range(len(point)):
            room[k] = point[k] if normal[k] * side > 0 else one - point[k]
        while True:
            covered, slope, free = zero, zero, 0
            for k in range(len(point)):
                covered += abs(normal[k]) * min(room[k], length)
                slope += abs(normal[k]) if room[k] > length else zero
                free += room[k] > length
            if free >= fewest or not slope > 0:
                break
            length, fewest = np.float32(length + (abs(gap) - covered) / slope), free
        for k in range(len(point)):
            room[k] = -side * np.sign(normal[k]) * min(room[k], length)


_project = numba.njit(_project_rows, cache=True, nogil=True, fastmath={"reassoc", "nsz"})
