"""MTCNN's search: a small network proposes boxes at every scale, and two larger ones judge them.

Its roundings are those of the original code, which stored galleries were made with.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muskox.faces.detection import mtcnn_networks
from muskox.models.onnx.runtime import INPUT
from muskox.serving.predictor import Floats

_THRESHOLDS, _PYRAMID_STEP, _CELL = (0.6, 0.7, 0.7), 0.709, 12
_BATCH = 64  # boxes at once, which bounds memory in a crowded picture
_MOST_BOXES = 2_000  # of the likeliest, at each step

Integers = NDArray[Any]


def detect(pixels: NDArray[np.uint8], smallest: int, threads: int) -> tuple[Floats, Floats, Floats]:
    """For RGB [H,W,3]: boxes [N,4] as left, top, right, bottom; scores; landmarks [N,5,2]."""
    propose, refine, decide = mtcnn_networks.open_networks(threads)
    sums = np.zeros((3, pixels.shape[0] + 1, pixels.shape[1] + 1), np.int32)
    pixels.transpose(2, 0, 1).cumsum(1, np.int32).cumsum(2, np.int32, sums[:, 1:, 1:])

    found = zip(*_propose_boxes(propose, sums, _CELL / smallest), strict=True)
    boxes, scores, shifts = map(np.concatenate, found)
    kept = _non_max_suppression(boxes, scores, 0.7)
    boxes = _square_boxes(_shift_boxes(boxes[kept], shifts[kept], 0))

    boxes, scores, shifts, *_ = _score_boxes(refine, sums, boxes, 24, _THRESHOLDS[1])
    kept = _non_max_suppression(boxes, scores, 0.7)
    boxes = _square_boxes(_shift_boxes(boxes[kept], shifts[kept], 1))

    boxes, scores, shifts, marks = _score_boxes(decide, sums, boxes, 48, _THRESHOLDS[2])
    corners, sides = boxes[:, None, :2], boxes[:, None, 2:] - boxes[:, None, :2] + 1
    landmarks = sides * marks.reshape(-1, 2, 5).transpose(0, 2, 1) + corners - 1
    boxes = _shift_boxes(boxes, shifts, 1)
    with_edges = boxes + np.array([0, 0, 1, 1], np.float32)
    kept = _non_max_suppression(with_edges, scores, 0.7, of_smaller=True)
    return boxes[kept], scores[kept], landmarks[kept]


def _propose_boxes(
    network: Any, sums: Integers, scale: float
) -> Iterator[tuple[Floats, Floats, Floats]]:
    height, width = sums.shape[1] - 1, sums.shape[2] - 1
    while min(height, width) * scale >= _CELL:
        (tops, bottoms), (lefts, rights) = (
            _bins(np.array([0]), np.array([side]), int(side * scale + 1))[:, 0]
            for side in (height, width)
        )
        rows = sums.take(bottoms, 1) - sums.take(tops, 1)
        totals = (rows.take(rights, 2) - rows.take(lefts, 2)).astype(np.float32)
        means = totals / np.outer(bottoms - tops, rights - lefts).astype(np.float32)
        (chances,), (shifts,) = network.run(None, {INPUT: means[None]})
        y, x = np.nonzero(chances[1] >= _THRESHOLDS[0])
        cells = (2 * np.stack([x, y, x, y], 1) + [1, 1, _CELL, _CELL]).astype(np.float32)
        boxes, scores = np.floor(cells / np.float32(scale)), chances[1, y, x]
        kept = _non_max_suppression(boxes, scores, 0.5)
        yield boxes[kept], scores[kept], shifts[:, y, x].T[kept]
        scale *= _PYRAMID_STEP


def _bins(starts: Integers, ends: Integers, count: int) -> Integers:
    """[2, spans, count]: where each of `count` cells of each span begins, and where it ends."""
    lengths, cells = (ends - starts)[:, None], np.arange(count)
    edges: Integers = np.stack([cells * lengths // count, -(-(cells + 1) * lengths // count)])
    edges += starts[:, None]
    return edges


def _score_boxes(
    network: Any, sums: Integers, boxes: Floats, side: int, least: float
) -> list[Floats]:
    """The boxes that score over `least`, their scores, and the network's other outputs."""
    starts = boxes[:, :2].astype(int).clip(min=1) - 1
    ends = np.minimum(boxes[:, 2:].astype(int), (sums.shape[2] - 1, sums.shape[1] - 1))
    inside = (ends > starts).all(axis=1)
    boxes, starts, ends = boxes[inside], starts[inside], ends[inside]
    if not len(boxes):
        return [np.empty((0, *shape), np.float32) for shape in ([4], [], [4], [10])]
    parts, flat = [], sums.reshape(3, -1)
    for batch in (slice(first, first + _BATCH) for first in range(0, len(boxes), _BATCH)):
        left, right = _bins(starts[batch, 0], ends[batch, 0], side)[:, :, None, :]
        top, bottom = _bins(starts[batch, 1], ends[batch, 1], side)[:, :, :, None]
        a, b, c, d = (
            flat.take(y * sums.shape[2] + x, 1) for y in (top, bottom) for x in (left, right)
        )
        areas = ((bottom - top) * (right - left)).astype(np.float32)
        means = (d - c - b + a).astype(np.float32) / areas
        parts.append(network.run(None, {INPUT: np.ascontiguousarray(means.swapaxes(0, 1))}))
    chances, *others = map(np.concatenate, zip(*parts, strict=True))
    return [each[chances[:, 1] > least] for each in (boxes, chances[:, 1], *others)]


def _shift_boxes(boxes: Floats, shifts: Floats, extra: int) -> Floats:
    moved: Floats = boxes + shifts * np.tile(boxes[:, 2:] - boxes[:, :2] + extra, 2)
    return moved


def _square_boxes(boxes: Floats) -> Floats:
    sides = boxes[:, 2:] - boxes[:, :2]
    longer = sides.max(axis=1, keepdims=True)
    corners = boxes[:, :2] + sides / 2 - longer / 2
    return np.hstack([corners, corners + longer])


def _non_max_suppression(
    boxes: Floats, scores: Floats, most: float, of_smaller: bool = False
) -> list[int]:
    """The rows to keep, best first. A box goes if it overlaps a better one by more than `most`."""
    order = np.argsort(-scores, kind="stable")[:_MOST_BOXES]
    left, top, right, bottom = np.ascontiguousarray(boxes[order].T)
    areas, is_waiting, kept = (right - left) * (bottom - top), np.ones(len(order), bool), []
    for best, row in enumerate(order.tolist()):
        if is_waiting[best]:
            kept.append(row)
            across = np.minimum(right, right[best]) - np.maximum(left, left[best])
            down = np.minimum(bottom, bottom[best]) - np.maximum(top, top[best])
            shared = np.maximum(across, 0) * np.maximum(down, 0)
            whole = np.minimum(areas, areas[best]) if of_smaller else areas + areas[best] - shared
            is_waiting &= shared <= most * whole
    return kept
