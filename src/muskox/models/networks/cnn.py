"""FatCC's CNN: two 5x5 convolutions with pooling, then three linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from muskox.models.kernels import cnn_ops, extension

MIN_SIDE = 16


class CNN(nn.Module):
    def __init__(self, shape: Sequence[int], widths: Sequence[int], classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        first, second, hidden, features = widths
        self.conv1 = nn.Conv2d(channels, first, 5)
        self.conv2 = nn.Conv2d(first, second, 5)
        self.fc1 = nn.Linear(second * ((height - 12) // 4) * ((width - 12) // 4), hidden)
        self.fc2 = nn.Linear(hidden, features)
        self.fc3 = nn.Linear(features, classes)
        self.tuned = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.tuned:
            maps = self._plain(x)
        elif extension.can_run(x):
            maps = self._compiled(x)
        else:
            maps = self._channels_last(x)
        logits: Tensor = self.fc3(self.fc2(self.fc1(maps).relu()).relu())
        return logits

    def _plain(self, x: Tensor) -> Tensor:
        for conv in (self.conv1, self.conv2):
            x = functional.max_pool2d(conv(x).relu(), 2)
        return x.flatten(1)

    def _compiled(self, x: Tensor) -> Tensor:
        blocks = cnn_ops.to_blocks(x)
        for conv in (self.conv1, self.conv2):
            assert conv.bias is not None
            blocks = cnn_ops.conv_pool_relu(blocks, conv.weight, conv.bias)
        return cnn_ops.from_blocks(blocks, len(x))

    def _channels_last(self, x: Tensor) -> Tensor:
        weight = self.conv1.weight.to(memory_format=torch.channels_last)
        if x.is_cpu and x.shape[1] == 1 and not weight.requires_grad:
            x = _GreyConvolution.apply(x, weight, self.conv1.bias)
        else:
            x = functional.conv2d(x, weight, self.conv1.bias)
        # Pooling first is the same function, on a quarter of the values.
        x = functional.max_pool2d(x, 2).relu()
        return functional.max_pool2d(self.conv2(x), 2).relu().flatten(1)


class _GreyConvolution(torch.autograd.Function):
    """A convolution of one channel, whose input gradient is a depthwise convolution.

    The library's own pads that one channel to a whole vector, and is several times slower.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return functional.conv2d(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        flipped = weight.flip(2, 3).to(gradient.dtype)
        parts = functional.conv2d(gradient, flipped, padding=4, groups=len(weight))
        return parts.sum(1, keepdim=True), None, None
