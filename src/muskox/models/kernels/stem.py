"""A faster pass through the stem of an ImageNet ResNet, on a CPU.

A vector holds 16 channels and an image has 3, so the library's 7x7 convolution leaves most of each
idle, in the input's gradient above all. With every 2x2 pixels stacked as channels, it is a 4x4 one.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def suits(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.padding) == ((7, 7), (2, 2), (3, 3))
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
    )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 3) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))
    bottom, right = (padding - 1 + side % 2 for side in x.shape[2:])
    pixels = _stacked(functional.pad(x, (padding + 1, right, padding + 1, bottom)))
    return functional.conv2d(pixels, _stacked(functional.pad(weight, (1, 0, 1, 0))), bias)


def _stacked(x: Tensor) -> Tensor:
    return functional.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)
