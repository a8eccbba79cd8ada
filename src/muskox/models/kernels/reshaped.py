"""Convolutions that the library does faster in another shape."""

import torch
from torch import Tensor
from torch.nn import functional


def convolve_tiny(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """3x3, as one matrix product. On a tiny map, the library's is mostly reordering weights."""
    padded = functional.pad(x.movedim(1, -1), (0, 0, 1, 1, 1, 1))
    # Unfolding the pixels' numbers, not the pixels, gives a much faster gradient.
    places = torch.arange(padded.shape[1:3].numel()).view(padded.shape[1:3])
    windows = places.unfold(0, 3, stride).unfold(1, 3, stride)
    picked = padded.flatten(1, 2).index_select(1, windows.flatten())
    patches = picked.view(len(x), *windows.shape[:2], -1)
    return functional.linear(patches, weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def convolve_stem(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """7x7 with a stride of 2, as a 4x4 one in which every 2x2 pixels are stacked as channels.

    A vector holds 16 channels and an image has 3, so the library leaves most of each idle.
    """
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))
    bottom, right = (padding - 1 + side % 2 for side in x.shape[2:])
    pixels = _stack(functional.pad(x, (padding + 1, right, padding + 1, bottom)))
    return functional.conv2d(pixels, _stack(functional.pad(weight, (1, 0, 1, 0))), bias)


def _stack(x: Tensor) -> Tensor:
    return functional.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)
