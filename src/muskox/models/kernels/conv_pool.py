"""A 5x5 convolution, ReLU and 2x2 max-pool in one pass, with its gradients.

Library convolutions fill a vector with channels, and the CNN has only 1 to 20 of those. Here a
vector holds the same pixel of several images, so tensors are [channel, row, column, image].

Along a row it uses Winograd's F(4, 5): a *tile* of 4 columns takes 8 products, where the direct way
takes 20. What is left is a convolution down the column, for each of those 8 *points*.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from muskox.models.kernels import launch
from muskox.models.kernels.vectors import (
    LANES,
    broadcast,
    drop_small,
    kernel,
    linear,
    load,
    maximum,
    products,
    store,
    store_totals,
    zeros,
)

_SIDE, _TILE, _POINTS = 5, 4, 8
_STRIP = 8  # rows, whose sums stay in registers
_REACH = _STRIP + _SIDE - 1
_FLAT = 1 + 2**-16  # four values within this ratio differ by rounding alone, as in a background
_TERMS = [(out, tap, out + tap) for out in range(_STRIP) for tap in range(_SIDE)]
_to_outputs = products(sorted(_TERMS, key=lambda term: term[2]))
_to_pixels = products([(pixel, tap, out) for out, tap, pixel in _TERMS])
_to_taps = products([(tap, out, pixel) for out, tap, pixel in _TERMS])


def _evaluate(terms: int) -> Any:
    """A polynomial at Toom and Cook's points."""
    finite = np.vander([0, 1, -1, 2, -2, 1 / 2, -1 / 2], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


_PIXELS, _TAPS = np.linalg.inv(_evaluate(_POINTS)).T.round(12), _evaluate(_SIDE)
_spread_pixels, _gather_pixels = linear(_PIXELS.tolist()), linear(_PIXELS.T.tolist())
_spread_outputs, _gather_outputs = linear(_evaluate(_TILE)), linear(_evaluate(_TILE).T)
_gather_taps = linear(_TAPS.T)
# An attack steps by the gradient's sign, so a gradient of zero must not come out as rounding.
_drop_rounding = drop_small(2**-21)


def fits(x: Tensor, weight: Tensor) -> bool:
    """The kernel trusts this check."""
    is_float = x.dtype == weight.dtype == torch.float32
    is_sound = (
        x.ndim == 4 and weight.shape[1:] == (x.shape[1], _SIDE, _SIDE) and min(x.shape[2:]) > _SIDE
    )
    return is_float and is_sound and len(x) > 0


def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out: Tensor = _ConvPool.apply(x, weight.contiguous(), bias.contiguous())
    return out


class _ConvPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        pixels, (_, _, height, width) = _put_images_last(x), x.shape
        out = x.new_empty(len(weight), (height - 4) // 2, (width - 4) // 2, pixels.shape[3])
        winners = torch.empty_like(out) if any(ctx.needs_input_grad) else x.new_empty(0)
        taps = weight.detach().numpy().reshape(-1, _SIDE) @ _TAPS.T
        taps = torch.from_numpy(taps.astype(np.float32)).view(*weight.shape[:3], _POINTS)
        _run(_forward, pixels, taps, bias, out, winners)
        ctx.save_for_backward(x, weight, bias, pixels, taps, winners)
        return out.movedim(3, 0)[: len(x)]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, pixels, taps, winners = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True`, as in a gradient penalty
            out = functional.max_pool2d(functional.conv2d(x, weight, bias).relu(), 2)
            wanted = [each for each in (x, weight, bias) if each.requires_grad]
            found = iter(torch.autograd.grad(out, wanted, upstream, create_graph=True))
            return tuple(next(found) if wants else None for wants in ctx.needs_input_grad)
        wants_x, *wants_weights = ctx.needs_input_grad
        gradient = _put_images_last(upstream)
        dx = x.new_empty(pixels.shape if wants_x else 0)
        is_by_image = hasattr(weight, "take_image_gradients")  # as DP-SGD asks
        parts = pixels.shape[3] // (1 if is_by_image else LANES) * any(wants_weights)
        dw = x.new_empty(parts, *weight.shape)
        _run(_backward, pixels, taps, gradient, winners, dx, dw)
        dx = dx.movedim(3, 0)[: len(x)] if wants_x else None
        if not parts:
            return dx, None, None
        passed = gradient * winners.sign()
        if is_by_image:
            dw = dw.view(-1, weight.numel(), LANES).mT.reshape(dw.shape)
            weight.take_image_gradients(dw[: len(x)])
            bias.take_image_gradients(passed.sum((1, 2)).T[: len(x)])
        return dx, dw.sum(0), passed.sum((1, 2, 3))


def _put_images_last(x: Tensor) -> Tensor:
    pixels, missing = x.flatten(1).T, -len(x) % LANES
    pixels = functional.pad(pixels, (0, missing)) if missing else pixels
    return pixels.contiguous().view(*x.shape[1:], -1)


def _run(step: Any, pixels: Tensor, taps: Tensor, *others: Tensor) -> None:
    """The parts of scratch are these, each named for where it begins, in floats:

    0       a block's pixels, then their gradient: [input, row, column], in rows of `pitch`
    points  a tile's points of those pixels: [input, point, row], in columns of `tall`
    sums    those of its outputs, or of their gradient: [output, point, row]
    totals  the weights' gradient
    work    one channel of a tile
    """
    (inputs, height, width, images), outputs = pixels.shape, len(taps)
    pitch = (-(-((width - 4) // 2 * 2) // _TILE) * _TILE + _SIDE - 1) * LANES
    tall = (-(-((height - 4) // 2 * 2) // _STRIP) * _STRIP + _SIDE - 1) * LANES
    points = 2 * inputs * height * pitch
    sums = points + inputs * _POINTS * tall
    totals = sums + outputs * _POINTS * tall
    work = totals + outputs * inputs * _SIDE**2 * LANES
    sizes = images, inputs, outputs, height, width, pitch, tall, points, sums, totals, work
    launch.run(step, images // LANES, work + _POINTS * tall, (pixels, taps, *others), sizes)


@kernel
def _stage(scratch: Any, x: Any, block: int, sizes: Any) -> None:
    """A block's pixels lie too far apart for the cache."""
    images, inputs, _, height, width, pitch = sizes[:6]
    for line in range(inputs * height):
        for column in range(pitch // LANES):
            source = block + (line * width + column) * images
            value = load(x, source, 0, 1) if column < width else zeros(1)
            store(scratch, line * pitch + column * LANES, 0, value)


@kernel
def _spread_tile(scratch: Any, left: int, sizes: Any) -> None:
    """The last row stands in for those below it, which reach no output."""
    _, inputs, _, height, _, pitch, tall, points = sizes[:8]
    for i in range(inputs):
        for row in range(tall // LANES):
            at = (i * height + min(row, height - 1)) * pitch + left * LANES
            values = _spread_pixels(load(scratch, at, LANES, _POINTS))
            store(scratch, points + i * _POINTS * tall + row * LANES, tall, values)


@kernel
def _forward(first: int, last: int, scratch: Any, tensors: Any, sizes: Any) -> None:
    """`winners` may be empty."""
    x, weight, bias, out, winners = tensors
    images, inputs, outputs, height, width, _, tall, points, sums, _, work = sizes
    rows, columns = (height - 4) // 2, (width - 4) // 2
    for block in range(first * LANES, last * LANES, LANES):
        _stage(scratch, x, block, sizes)
        for left in range(0, 2 * columns, _TILE):
            _spread_tile(scratch, left, sizes)
            for o in range(outputs):
                for point in range(_POINTS):
                    for strip in range(0, 2 * rows * LANES, _STRIP * LANES):
                        found = zeros(_STRIP)
                        for i in range(inputs):
                            at = points + (i * _POINTS + point) * tall + strip
                            taps = _read_taps(weight, o * inputs + i, point)
                            found = _to_outputs(found, taps, load(scratch, at, LANES, _REACH))
                        store(scratch, sums + point * tall + strip, LANES, found)
                for row in range(2 * rows):
                    line = _gather_outputs(load(scratch, sums + row * LANES, tall, _POINTS))
                    store(scratch, work + row * _TILE * LANES, LANES, line + bias[o])
                for row in range(rows):
                    for column in range(left // 2, min(columns, (left + _TILE) // 2)):
                        at = ((o * rows + row) * columns + column) * images + block
                        corner = work + (2 * row * _TILE + 2 * column - left) * LANES
                        _pool(scratch, corner, out, winners, at)


@kernel
def _read_taps(weight: Any, pair: int, point: int) -> Any:
    return broadcast(weight, pair * _SIDE * _POINTS + point, _POINTS, _SIDE)


@kernel
def _pool(scratch: Any, start: int, out: Any, winners: Any, at: int) -> None:
    """The first of equals wins, as in PyTorch. `winners` count from 1, with 0 for the ReLU's."""
    best, winner, lowest = zeros(1), zeros(1), load(scratch, start, 0, 1) * -1
    for corner in range(4):
        value = load(scratch, start + (corner // 2 * _TILE + corner % 2) * LANES, 0, 1)
        if len(winners):
            winner = maximum((value > best) * (corner + 1), winner)
            lowest = maximum(value * -1, lowest)
        best = maximum(value, best)
    store(out, at, 0, best)
    if len(winners):
        store(winners, at, 0, winner + (lowest * -_FLAT > best) * (winner * -1 + 1))


@kernel
def _backward(first: int, last: int, scratch: Any, tensors: Any, sizes: Any) -> None:
    """`dx` and `dw` may be empty. `dw` has room for each image's gradient, or each block's."""
    x, weight, gradient, winners, dx, dw = tensors
    images, inputs, outputs, height, width, pitch, _, points, _, totals, work = sizes
    count = outputs * inputs * _SIDE**2
    for block in range(first * LANES, last * LANES, LANES):
        _clear(scratch, points // 2, points if len(dx) else 0)
        if len(dw):
            _clear(scratch, totals, work)
            _stage(scratch, x, block, sizes)
        for left in range(0, (width - 4) // 2 * 2, _TILE):
            _unpool_tile(scratch, gradient, winners, block, left, sizes)
            if len(dx):
                _add_to_pixels(scratch, weight, left, sizes)
            if len(dw):
                _spread_tile(scratch, left, sizes)
                _add_to_taps(scratch, sizes)
        for line in range(inputs * height if len(dx) else 0):
            for column in range(width):
                at = points // 2 + line * pitch + column * LANES
                value = load(scratch, at, 0, 1) if column * LANES < pitch else zeros(1)
                store(dx, (line * width + column) * images + block, 0, value)
        for k in range(0, count if len(dw) else 0, _SIDE):
            taps = load(scratch, totals + k * LANES, LANES, _SIDE)
            if len(dw) == images * count:
                store(dw, block * count + k * LANES, LANES, taps)
            else:
                store_totals(dw, block // LANES * count + k, 1, taps)


@kernel
def _clear(scratch: Any, start: int, end: int) -> None:
    for at in range(start, end, LANES):
        store(scratch, at, 0, zeros(1))


@kernel
def _unpool_tile(scratch: Any, upstream: Any, won: Any, block: int, left: int, sizes: Any) -> None:
    """The points of the gradient before the pooling."""
    images, _, outputs, height, width, _, tall, _, sums, _, work = sizes
    rows, columns, padded = (height - 4) // 2, (width - 4) // 2, tall // LANES - (_SIDE - 1)
    for o in range(outputs):
        for row in range(padded // 2):
            for pair in range(2):
                column, value, winner = left // 2 + pair, zeros(1), zeros(1)
                if row < rows and column < columns:
                    at = ((o * rows + row) * columns + column) * images + block
                    value, winner = load(upstream, at, 0, 1), load(won, at, 0, 1)
                for corner in range(4):
                    at = ((2 * row + corner // 2) * _TILE + 2 * pair + corner % 2) * LANES
                    store(scratch, work + at, 0, value * (winner == corner + 1))
        for row in range(padded):
            line = _spread_outputs(load(scratch, work + row * _TILE * LANES, LANES, _TILE))
            store(scratch, sums + o * _POINTS * tall + row * LANES, tall, line)


@kernel
def _add_to_pixels(scratch: Any, weight: Any, left: int, sizes: Any) -> None:
    _, inputs, outputs, height, _, pitch, tall, points, sums, _, work = sizes
    for i in range(inputs):
        _clear(scratch, work, work + _POINTS * tall)
        for point in range(_POINTS):
            for strip in range(0, tall - (_SIDE - 1) * LANES, _STRIP * LANES):
                found = load(scratch, work + point * tall + strip, LANES, _REACH)
                for o in range(outputs):
                    at = sums + (o * _POINTS + point) * tall + strip
                    taps = _read_taps(weight, o * inputs + i, point)
                    found = _to_pixels(found, taps, load(scratch, at, LANES, _STRIP))
                store(scratch, work + point * tall + strip, LANES, found)
        for row in range(min(height, tall // LANES)):
            line = _gather_pixels(load(scratch, work + row * LANES, tall, _POINTS))
            at = points // 2 + (i * height + row) * pitch + left * LANES
            store(scratch, at, LANES, _drop_rounding(line) + load(scratch, at, LANES, _POINTS))


@kernel
def _add_to_taps(scratch: Any, sizes: Any) -> None:
    _, inputs, outputs, _, _, _, tall, points, sums, totals, work = sizes
    for o in range(outputs):
        for i in range(inputs):
            for point in range(_POINTS):
                taps = zeros(_SIDE)
                for strip in range(0, tall - (_SIDE - 1) * LANES, _STRIP * LANES):
                    at = point * tall + strip
                    values = load(scratch, sums + o * _POINTS * tall + at, LANES, _STRIP)
                    pixels = load(scratch, points + i * _POINTS * tall + at, LANES, _REACH)
                    taps = _to_taps(taps, values, pixels)
                store(scratch, work + point * LANES, _POINTS * LANES, taps)
            for dy in range(_SIDE):
                line = _gather_taps(load(scratch, work + dy * _POINTS * LANES, LANES, _POINTS))
                at = totals + ((o * inputs + i) * _SIDE + dy) * _SIDE * LANES
                store(scratch, at, LANES, line + load(scratch, at, LANES, _SIDE))
