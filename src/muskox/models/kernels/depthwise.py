"""A depthwise convolution whose weight gradient is fast on a CPU, as ConvNeXt needs.

oneDNN's own takes ten to a hundred times as long as the forward pass. But that gradient is itself
a depthwise convolution, of each image's input by its output's gradient.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_PIXELS = 1024  # of a map, which becomes a kernel


def tune(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _suits(layer) and "forward" not in vars(layer):
            layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def _suits(conv: nn.Conv2d) -> bool:
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels > 1
    keeps_size = conv.padding == tuple((side - 1) / 2 for side in conv.kernel_size)
    is_plain = (conv.stride, conv.dilation, conv.padding_mode) == ((1, 1), (1, 1), "zeros")
    return is_depthwise and keeps_size and is_plain and min(conv.kernel_size) > 3


def _forward(conv: nn.Conv2d, x: Tensor) -> Tensor:
    is_trained = conv.weight.requires_grad and torch.is_grad_enabled()
    if not (is_trained and x.is_cpu and x.ndim == 4 and x.shape[2:].numel() <= _MOST_PIXELS):
        return nn.Conv2d.forward(conv, x)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    bias = None if conv.bias is None else conv.bias.to(dtype)
    out: Tensor = _Depthwise.apply(x.to(dtype), conv.weight.to(dtype), bias)
    return out


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = {"padding": [side // 2 for side in weight.shape[2:]], "groups": len(weight)}
        return functional.conv2d(x, weight, bias, **ctx.options)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """It is made of plain operations, so it has a gradient too."""
        x, weight = ctx.saved_tensors
        images, channels, height, width = x.shape
        side_by_side = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).movedim(-1, 1)
        kernels = upstream.reshape(-1, 1, height, width)
        each = functional.conv2d(side_by_side, kernels, **ctx.options | {"groups": len(kernels)})
        return (
            functional.conv2d(upstream, weight.flip(2, 3), **ctx.options),
            each.unflatten(1, (images, channels)).sum(1).movedim(0, 1),
            upstream.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None,
        )
