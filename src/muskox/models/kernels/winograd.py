"""The compiled 3x3 convolution (`winograd.c`), as autograd operations."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.grad import conv2d_input, conv2d_weight

from muskox.models.kernels import extension

_TILE = 4
_FEWEST_TILES = 16  # below that, transforming the weights costs more than it saves
_CHANNEL_GROUP = 32


def suits(conv: nn.Conv2d, x: Tensor) -> bool:
    return (
        (conv.stride, conv.padding, conv.dilation) == ((1, 1),) * 3
        and (conv.groups, conv.bias, conv.padding_mode) == (1, None, "zeros")
        and fits(x, conv.weight)
    )


def fits(x: Tensor, weight: Tensor) -> bool:
    """The C code trusts this check, and would read past the end of a tensor without it."""
    images, channels, height, width = x.shape
    return (
        extension.can_run(x)
        and extension.can_run(weight)
        and weight.shape[1:] == (channels, 3, 3)
        and not (channels % _CHANNEL_GROUP or len(weight) % _CHANNEL_GROUP)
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
        if given is not None and (given.shape != wanted or not extension.can_run(given)):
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
    images, _, height, width = x.shape
    outputs, library = weight.shape[1 if transposed else 0], extension.libraries()[0]
    shape = _shape(x, outputs, transposed=transposed)
    x, weight = _channels_last(x), _channels_last(weight)
    shortcut = None if shortcut is None else _channels_last(shortcut)
    scale = x.new_ones(len(weight)) if scale is None else scale
    scratch = x.new_empty(library.winograd_scratch_size(shape))
    out = torch.empty(
        images, outputs, height, width, dtype=x.dtype, memory_format=torch.channels_last
    )
    library.winograd(shape, *extension.addresses(x, weight, scale, shift, shortcut, scratch, out))
    return out


def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    outputs, library = gradient.shape[1], extension.libraries()[0]
    shape = _shape(x, outputs, transposed=False)
    x, gradient = _channels_last(x), _channels_last(gradient)
    scratch = x.new_empty(library.winograd_weights_scratch_size(shape))
    out = x.new_zeros(outputs, 3, 3, x.shape[1])
    library.winograd_weights(shape, *extension.addresses(x, gradient, scratch, out))
    return out.permute(0, 3, 1, 2)


def _shape(x: Tensor, outputs: int, *, transposed: bool) -> ctypes.Array[ctypes.c_ssize_t]:
    images, inputs, height, width = x.shape
    sizes = images, height, width, inputs, outputs, torch.get_num_threads(), transposed
    return (ctypes.c_ssize_t * len(sizes))(*sizes)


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
        if torch.is_grad_enabled():  # `create_graph=True`, as in a gradient penalty
            return (
                conv2d_input(x.shape, weight, gradient, padding=1) if wants_x else None,
                conv2d_weight(x, weight.shape, gradient, padding=1) if wants_weight else None,
            )
        return (
            _run(gradient, weight, transposed=True) if wants_x else None,
            _weight_gradient(x, gradient) if wants_weight else None,
        )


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
