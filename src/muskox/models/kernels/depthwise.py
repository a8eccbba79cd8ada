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
    # With constant weights, the library's own pass gives the input's gradient.
    out: Tensor = _WithWeightGradient.apply(
        conv._conv_forward(x, conv.weight.detach(), None), x.detach(), conv.weight
    )
    return out if conv.bias is None else out + conv.bias.to(out.dtype).view(-1, 1, 1)


class _WithWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x.to(out.dtype))
        ctx.padding = [side // 2 for side in weight.shape[2:]]
        ctx.mark_dirty(out)  # or it could not be changed in place afterwards
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor]:
        (x,) = ctx.saved_tensors
        images, channels, height, width = x.shape
        side_by_side = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).movedim(-1, 1)
        kernels = upstream.reshape(-1, 1, height, width)
        each = functional.conv2d(side_by_side, kernels, padding=ctx.padding, groups=len(kernels))
        return upstream, None, each.unflatten(1, (images, channels)).float().sum(1).movedim(0, 1)
