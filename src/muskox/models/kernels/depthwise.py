"""A 7x7 depthwise convolution, as ConvNeXt has. A vector holds channels of one pixel.

The library's own weight gradient takes ten to a hundred times as long as its forward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from muskox.models.kernels import launch
from muskox.models.kernels.vectors import LANES, kernel, load, products, store, zeros

_SIDE, _EDGE, _STRIP = 7, 3, 5
_REACH = _STRIP + _SIDE - 1
_TERMS = [(out, tap, out + tap) for tap in range(_SIDE) for out in range(_STRIP)]
_to_outputs, _to_taps = products(_TERMS), products([(tap, out, k) for out, tap, k in _TERMS])


def fits(x: Tensor, weight: Tensor) -> bool:
    """The kernel trusts this check."""
    is_float = weight.dtype == torch.float32 and x.dtype in {torch.float32, torch.bfloat16}
    is_sound = x.ndim == 4 and x.shape[1] == len(weight) and x.numel() > 0
    return is_float and is_sound and not len(weight) % LANES


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A smaller filter gets a border of zeros."""
    weight = functional.pad(weight, [(_SIDE - weight.shape[2]) // 2] * 4)
    out: Tensor = _Depthwise.apply(
        x, weight, weight.new_zeros(len(weight)) if bias is None else bias
    )
    return out


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        out = torch.empty_like(x, memory_format=torch.channels_last)
        _run(x, out, torch.cat([weight.flatten(1).T, bias[None]]), is_weight_gradient=False)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
        dx = convolve(upstream, weight.flip(2, 3), None) if wants_x else None
        dw = None
        if wants_weight and torch.is_grad_enabled():  # as in a gradient penalty
            dw = conv2d_weight(x, weight.shape, upstream, padding=_EDGE, groups=len(weight))
        elif wants_weight:
            _run(
                x,
                upstream,
                taps := weight.new_zeros(_SIDE**2, len(weight)),
                is_weight_gradient=True,
            )
            dw = taps.T.view(weight.shape)
        return dx, dw, upstream.sum((0, 2, 3)) if wants_bias else None


def _run(x: Tensor, out: Tensor, taps: Tensor, *, is_weight_gradient: bool) -> None:
    images, channels, height, width = x.shape
    pitch = (-(-width // _STRIP) * _STRIP + _SIDE - 1) * LANES
    maps = (each.movedim(1, 3).contiguous() for each in (x, out))
    sizes = images, channels, height, width, pitch, int(is_weight_gradient)
    launch.run(_convolve, channels // LANES, (height + 1) * pitch, (*maps, taps), sizes)


@kernel
def _convolve(first: int, last: int, scratch: Any, tensors: Any, sizes: Any) -> None:
    """The bias follows the taps. For their gradient, `out` is read and the taps are added to."""
    (x, out, taps), (images, channels, height, width, pitch, is_weight_gradient) = tensors, sizes
    line = height * pitch  # one row of `out`, after one vector's map of `x` between zeros
    for at in range(0, len(scratch), LANES):
        store(scratch, at, 0, zeros(1))
    for image in range(images):
        for c in range(first * LANES, last * LANES, LANES):
            for row in range(height):
                for column in range(width):
                    value = load(x, ((image * height + row) * width + column) * channels + c, 0, 1)
                    store(scratch, row * pitch + (_EDGE + column) * LANES, 0, value)
            for row in range(height):
                start = (image * height + row) * width * channels + c
                lines = range(max(0, _EDGE - row), min(_SIDE, height + _EDGE - row))
                if is_weight_gradient:
                    for k in range(width):
                        store(scratch, line + k * LANES, 0, load(out, start + k * channels, 0, 1))
                    for dy in lines:
                        sums = load(taps, dy * _SIDE * channels + c, channels, _SIDE)
                        for at in range(0, width * LANES, _STRIP * LANES):
                            pixels = load(scratch, (row + dy - _EDGE) * pitch + at, LANES, _REACH)
                            sums = _to_taps(sums, load(scratch, line + at, LANES, _STRIP), pixels)
                        store(taps, dy * _SIDE * channels + c, channels, sums)
                    continue
                for at in range(0, width * LANES, _STRIP * LANES):
                    strip = zeros(_STRIP) + load(taps, _SIDE**2 * channels + c, 0, 1)
                    for dy in lines:
                        pixels = load(scratch, (row + dy - _EDGE) * pitch + at, LANES, _REACH)
                        weights = load(taps, dy * _SIDE * channels + c, channels, _SIDE)
                        strip = _to_outputs(strip, weights, pixels)
                    store(scratch, line + at, LANES, strip)
                for k in range(width):
                    store(out, start + k * channels, 0, load(scratch, line + k * LANES, 0, 1))
