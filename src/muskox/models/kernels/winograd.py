"""A 3x3 convolution with padding 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

A tile of 4x4 outputs takes 36 products for each pair of channels, where the direct way takes 144.
Images are channels-last. Tiles share nothing, so threads do not change a result.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from muskox.models.kernels import launch, matmul, vectors
from muskox.models.kernels.matmul import BOOST, PANEL, ROWS
from muskox.models.kernels.vectors import LANES, kernel, linear, load, store, zeros

_OUT, _IN, _POINTS = 4, 6, 36
_PATCH = _POINTS * LANES
_GAP = 16  # a cache line between the points' planes keeps them out of one another's cache sets
_FEWEST_TILES, _ENOUGH_TILES = 8, 96
_TILES_AT_ONCE = 256  # for the weights' gradient, so that their points stay in the cache


def _make_transforms() -> tuple[Any, Any, Any]:
    """Toom and Cook's, of pixels, outputs and taps. These points round less than 1 and 2 do.

    Those of pixels and taps lengthen nothing, so what fits int16 before them fits it after.
    """

    def evaluate(terms: int) -> Any:
        finite = np.vander([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    pixels, taps = np.linalg.inv(evaluate(_IN)).T.round(12), evaluate(3)
    first, second = (np.linalg.norm(each, axis=1, keepdims=True) for each in (pixels, taps))
    return pixels / first, evaluate(_OUT) * first * second, np.kron(taps / second, taps / second)


_PIXELS, _OUTPUTS, _TAPS = _make_transforms()
_spread, _gather, _spread_taps = linear(_PIXELS), linear(_OUTPUTS.T), linear(_TAPS)
_spread_outputs = linear([[0, *row, 0] for row in _OUTPUTS])  # of a tile with its border


def fits(x: Tensor, weight: Tensor, *, is_fixed: bool) -> bool:
    """The kernel trusts this check. Weights that change need enough tiles to pay for their own."""
    images, channels, height, width = x.shape
    fewest = _FEWEST_TILES if is_fixed else min(channels, _ENOUGH_TILES)
    return (
        weight.shape[1:] == (channels, 3, 3)
        and weight.dtype == torch.float32
        and x.dtype in {torch.float32, torch.bfloat16}
        and not (channels % 32 or len(weight) % 32)
        and min(height, width) >= _OUT - is_fixed
        and images * _count_tiles(height, width) >= fewest
    )


def _count_tiles(height: int, width: int) -> int:
    return math.ceil(height / _OUT) * math.ceil(width / _OUT)


class Weights(matmul.Weights):
    def _pack(self, taps: Tensor) -> Tensor:
        points = taps.new_empty(len(taps), _POINTS, taps.shape[2] >> self._is_rough, PANEL)
        sizes = taps[0, 0].numel(), int(self._is_rough)
        launch.run(_transform, len(taps), 0, (taps, points), sizes)
        return points

    def forward(self, x: Tensor, *, activated: bool, is_tracked: bool) -> tuple[Tensor, Tensor]:
        """The result, and what `backward` needs of the ReLU."""
        out = self._apply(x, x.new_empty(0), activated)
        return out.movedim(3, 1), out if activated and is_tracked else x.new_empty(0)

    def backward(self, upstream: Tensor, out: Tensor) -> Tensor:
        return self.transposed._apply(upstream, out, False).movedim(3, 1)

    def backward_plainly(self, upstream: Tensor, out: Tensor) -> Tensor:
        upstream = upstream * (out > 0) if len(out) else upstream
        return torch.conv_transpose2d(upstream, self._weight.to(upstream), padding=1)

    def _apply(self, x: Tensor, mask: Tensor, relu: bool) -> Tensor:
        (images, inputs, height, width), outputs = x.shape, len(self._weight)
        tiles, threads = images * _count_tiles(height, width), torch.get_num_threads()
        # Wide layers read their weights from memory, so each reading must serve more tiles.
        blocks = math.ceil(tiles / (max(24, outputs // 3) * threads)) * threads
        block = math.ceil(tiles / (blocks * ROWS)) * ROWS
        pixels, out = x.movedim(1, 3).contiguous(), x.new_empty(images, height, width, outputs)
        tensors = pixels, mask, self._panels, self._units, self._bias, out
        sizes = height, width, inputs, outputs, tiles, block, int(self._is_rough), int(relu)
        scratch = _POINTS * ((block + 1) * (inputs + PANEL) + 2 * _GAP) + block
        launch.run(_convolve, math.ceil(tiles / block), scratch, tensors, sizes)
        return out


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    out: Tensor = _Trained.apply(x, weight)
    return out


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        weights = Weights(weight, None, is_rough=False)
        return weights.forward(x, activated=False, is_tracked=False)[0].detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad
        dx = convolve(upstream, matmul.transpose(weight)) if wants_x else None
        if wants_weight and torch.is_grad_enabled():  # as in a gradient penalty
            return dx, conv2d_weight(x, weight.shape, upstream, padding=1)
        return dx, _find_weight_gradient(x, upstream) if wants_weight else None


def _find_weight_gradient(x: Tensor, upstream: Tensor) -> Tensor:
    """At each point, the product of the pixels and the outputs' gradient, summed over the tiles."""
    (images, inputs, height, width), outputs = x.shape, upstream.shape[1]
    tiles, total = images * _count_tiles(height, width), x.new_zeros(_POINTS, outputs, inputs)
    maps = [each.movedim(1, 3).contiguous() for each in (x, upstream)]
    for start in range(0, tiles, _TILES_AT_ONCE):
        count = min(_TILES_AT_ONCE, tiles - start)
        points = [x.new_empty(count, _POINTS, each.shape[3]) for each in maps]
        for is_output, tensors in enumerate(zip(maps, points, strict=True)):
            sizes = *tensors[0].shape[1:], start, is_output
            launch.run(_find_points, count, _PATCH, tensors, sizes)
        total.baddbmm_(points[1].permute(1, 2, 0), points[0].transpose(0, 1))
    taps = x.new_tensor(_TAPS.T) @ total.flatten(1)
    return taps.view(3, 3, outputs, inputs).permute(2, 3, 0, 1)


@kernel
def _find_points(first: int, last: int, scratch: Any, tensors: Any, sizes: Any) -> None:
    (x, points), (height, width, channels, start, is_output) = tensors, sizes
    for tile in range(first, last):
        image, top, left = _locate(start + tile, height, width)
        for c in range(0, channels, LANES):
            for point in range(_POINTS):
                row, column = top - 1 + point // _IN, left - 1 + point % _IN
                pixel = ((image * height + row) * width + column) * channels + c
                is_inside = 0 <= row < height and 0 <= column < width
                store(scratch, point * LANES, 0, load(x, pixel, 0, 1) if is_inside else zeros(1))
            for at in range(0, _PATCH, _IN * LANES):
                line = load(scratch, at, LANES, _IN)
                store(scratch, at, LANES, _spread_outputs(line) if is_output else _spread(line))
            for column in range(_IN):
                line = load(scratch, column * LANES, _IN * LANES, _IN)
                line = _spread_outputs(line) if is_output else _spread(line)
                store(points, (tile * _POINTS + column) * channels + c, _IN * channels, line)


@kernel
def _transform(first: int, last: int, scratch: Any, tensors: Any, sizes: Any) -> None:
    (taps, points), (size, is_rough), half = tensors, sizes, LANES * PANEL
    for panel in range(first, last):
        for k in range(0, size >> is_rough, LANES):
            at = panel * 9 * size + k + k // half * half * is_rough
            made = _spread_taps(load(taps, at, size, 9))
            if is_rough:
                made = vectors.to_pairs(made, _spread_taps(load(taps, at + half, size, 9)))
            store(points, (panel * _POINTS * size >> is_rough) + k, size >> is_rough, made)


@kernel
def _convolve(first: int, last: int, scratch: Any, tensors: Any, sizes: Any) -> None:
    """Scratch holds one tile, then a block's points, their sums for one panel, and their units."""
    x, mask, weights, units, bias, out = tensors
    _, _, inputs, outputs, tiles, block, is_rough, _ = sizes
    depth = inputs >> is_rough
    plane, sum_plane = block * depth + _GAP, block * PANEL + _GAP
    points = _POINTS * (inputs + PANEL)
    sums = points + _POINTS * plane
    scales = sums + _POINTS * sum_plane
    for start in range(first * block, min(last * block, tiles), block):
        count = min(block, tiles - start)
        for t in range(count):
            to = points + t // ROWS * ROWS * depth + t % ROWS * LANES
            scratch[scales + t] = _read_tile(scratch, to, plane, x, mask, start + t, sizes)
        for o in range(0, outputs, PANEL):
            for point in range(_POINTS):
                panel = (o * _POINTS + point * PANEL) * depth
                for t in range(0, count, ROWS):
                    at = points + point * plane + t * depth
                    to = sums + point * sum_plane + t * PANEL
                    matmul.multiply(scratch, at, to, weights, panel, depth, is_rough)
            for t in range(count):
                for c in range(o, o + PANEL, LANES):
                    unit = load(units, c, 0, 1) * scratch[scales + t]
                    for column in range(_IN):
                        at = sums + column * sum_plane + t * PANEL + c - o
                        values = load(scratch, at, _IN * sum_plane, _IN)
                        values = vectors.times_integers(values, unit) if is_rough else values
                        store(scratch, column * LANES, _IN * LANES, _gather(values))
                    _write_tile(scratch, out, bias, c, start + t, sizes)


@kernel
def _locate(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """The image, row and column of its first output."""
    down, across = np.uint32((height + _OUT - 1) // _OUT), np.uint32((width + _OUT - 1) // _OUT)
    line, column = divmod(np.uint32(tile), across)
    return int(line // down), int(line % down) * _OUT, int(column) * _OUT


@kernel
def _read_tile(scratch: Any, to: int, plane: int, x: Any, mask: Any, tile: int, sizes: Any) -> Any:
    """Gives the unit that its points are in."""
    height, width, inputs, _, _, _, is_rough, _ = sizes
    (image, top, left), squares, halfway = _locate(tile, height, width), zeros(2), _POINTS * inputs
    for point in range(_POINTS):
        row, column = top - 1 + point // _IN, left - 1 + point % _IN
        pixel = ((image * height + row) * width + column) * inputs
        is_inside = 0 <= row < height and 0 <= column < width
        for c in range(0, inputs, PANEL):
            values = load(x, pixel + c, LANES, 2) if is_inside else zeros(2)
            if is_inside and len(mask):
                values = values * (load(mask, pixel + c, LANES, 2) > 0)
            store(scratch, c * _POINTS + point * LANES, _PATCH, values)
            squares = squares + (values * BOOST) * (values * BOOST)
    unit = matmul.find_unit(scratch, halfway, squares)
    for c in range(0, inputs, PANEL):
        for line in range(2 * _IN):
            values = _spread(load(scratch, c * _POINTS + line * _IN * LANES, LANES, _IN))
            store(scratch, halfway + line // _IN * _PATCH + line % _IN * LANES, _IN * LANES, values)
        for column in range(_IN):
            low = _spread(load(scratch, halfway + column * _IN * LANES, LANES, _IN))
            high = _spread(load(scratch, halfway + column * _IN * LANES + _PATCH, LANES, _IN))
            at = to + column * plane + (c >> is_rough) * ROWS
            matmul.put(scratch, at, _IN * plane, low, high, 1 / unit, is_rough)
    return unit


@kernel
def _write_tile(scratch: Any, out: Any, bias: Any, channel: int, tile: int, sizes: Any) -> None:
    """One vector of its channels, whose columns are transformed already."""
    height, width, _, outputs, _, _, _, relu = sizes
    image, top, left = _locate(tile, height, width)
    for row in range(min(_OUT, height - top)):
        line = _gather(load(scratch, row * _IN * LANES, LANES, _IN)) + load(bias, channel, 0, 1)
        store(scratch, _PATCH, LANES, vectors.maximum(line, 0) if relu else line)
        at = ((image * height + top + row) * width + left) * outputs + channel
        for k in range(min(_OUT, width - left)):
            store(out, at + k * outputs, 0, load(scratch, _PATCH + k * LANES, 0, 1))
