"""The compiled 3x3 convolution (`winograd.c`), as autograd operations."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.grad import conv2d_input

from muskox.models import compiled

_TILE = 4
_FEWEST_TILES = 16  # below that, transforming the weights costs more than it saves
_CHANNEL_GROUP = 32


def suits(conv: nn.Conv2d, x: Tensor) -> bool:
    """The C code trusts this check, and would read past the end of a tensor without it."""
    images, channels, height, width = x.shape
    return (
        compiled.can_run(x)
        and compiled.can_run(conv.weight)
        and conv.weight.shape[1:] == (channels, 3, 3)
        and (conv.stride, conv.padding, conv.dilation) == ((1, 1),) * 3
        and (conv.groups, conv.bias, conv.padding_mode) == (1, None, "zeros")
        and not (channels % _CHANNEL_GROUP or len(conv.weight) % _CHANNEL_GROUP)
        and min(height, width) >= _TILE
        and images * math.ceil(height / _TILE) * math.ceil(width / _TILE) >= _FEWEST_TILES
    )


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    result: Tensor = _Convolution.apply(x, weight)
    return result


def frozen_layer(
    x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, shortcut: Tensor | None
) -> Tensor:
    """`relu(conv(x) * scale + shift + shortcut)` in one pass, with no gradient for the weights."""
    channels, shape = weight.shape[:1], (len(x), len(weight), *x.shape[2:])
    for given, wanted in ((scale, channels), (shift, channels), (shortcut, shape)):
        if given is not None and (given.shape != wanted or not compiled.can_run(given)):
            raise RuntimeError(f"expected float32 of shape {list(wanted)}, not {list(given.shape)}")
    result: Tensor = _FrozenLayer.apply(x, weight, scale, shift, shortcut)
    return result


def _run(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    shortcut: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    images, inputs, height, width = x.shape
    outputs, library = weight.shape[1 if transposed else 0], compiled.libraries()[0]
    shape = (ctypes.c_ssize_t * 7)(
        images, height, width, inputs, outputs, torch.get_num_threads(), transposed
    )
    x, weight = _channels_last(x), _channels_last(weight)
    shortcut = None if shortcut is None else _channels_last(shortcut)
    scale = x.new_ones(len(weight)) if scale is None else scale
    scratch = x.new_empty(library.winograd_scratch_size(shape))
    out = torch.empty(
        images, outputs, height, width, dtype=x.dtype, memory_format=torch.channels_last
    )
    library.winograd(shape, *compiled.addresses(x, weight, scale, shift, shortcut, scratch, out))
    return out


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight = ctx.needs_input_grad
        dx = None
        if wants_x and torch.is_grad_enabled():  # `create_graph=True`, as in a gradient penalty
            dx = conv2d_input(x.shape, weight, gradient, padding=1)
        elif wants_x:
            dx = _run(gradient, weight, transposed=True)
        if not wants_weight:
            return dx, None
        ones, zeros = (1, 1), (0, 0)
        return dx, torch.ops.aten.convolution_backward(
            gradient, x, weight, None, ones, ones, ones, False, zeros, 1, (False, True, False)
        )[1]


class _FrozenLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, shortcut: Tensor | None
    ) -> Tensor:
        out = _run(x, weight, scale, shift, shortcut)
        ctx.save_for_backward(weight, scale, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale, out = ctx.saved_tensors
        wants_x, *_, wants_shortcut = ctx.needs_input_grad
        gradient = torch.ops.aten.threshold_backward(gradient, out, 0)
        dx = _run(gradient, weight, scale, transposed=True) if wants_x else None
        return dx, None, None, None, gradient if wants_shortcut else None
