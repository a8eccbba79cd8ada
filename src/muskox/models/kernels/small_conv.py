"""A 3x3 convolution of a tiny map, as one matrix product.

The library's own spends most of its time there on reordering the weights, at every call.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from muskox.models.kernels import extension

_LARGEST_RESULT = 3  # pixels along a side; Winograd's tiles take over from 4, but only in float32


def suits(conv: nn.Conv2d, x: Tensor) -> bool:
    is_mixed = x.is_cpu and torch.is_autocast_enabled("cpu")
    return (
        (is_mixed or extension.can_run(x))
        and (conv.kernel_size, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1))
        and (conv.groups, conv.padding_mode) == (1, "zeros")
        and max(x.shape[2:]) <= (_LARGEST_RESULT + is_mixed) * min(conv.stride)
    )


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    padded = functional.pad(x.movedim(1, -1), (0, 0, 1, 1, 1, 1))
    # Unfolding the pixels' numbers, not the pixels, gives a much faster gradient.
    places = torch.arange(padded.shape[1:3].numel()).view(padded.shape[1:3])
    windows = places.unfold(0, 3, conv.stride[0]).unfold(1, 3, conv.stride[1])
    picked = padded.flatten(1, 2).index_select(1, windows.flatten())
    patches = picked.view(len(x), *windows.shape[:2], -1)
    weight = conv.weight.movedim(1, -1).flatten(1)  # no copy, where it is channels-last
    return functional.linear(patches, weight, conv.bias).movedim(-1, 1)
