"""AlexNet, with its first convolution and first linear layer sized to the images."""

from collections.abc import Sequence

import torch
from torch import nn

_MIN_SIDE = 63


def build(shape: Sequence[int], classes: int) -> nn.Module:
    from torchvision.models import AlexNet  # it takes seconds to load

    with torch.device("meta"):
        template = AlexNet(classes)
    size = tuple(max(side, _MIN_SIDE) for side in shape[1:])
    template.features[0] = nn.Conv2d(shape[0], 64, 11, stride=4, padding=2, device="meta")
    maps = template.features(torch.empty(1, shape[0], *size, device="meta")).numel()
    template.classifier[1] = nn.Linear(maps, 4096, device="meta")
    network = nn.Sequential(
        nn.Identity() if size == tuple(shape[1:]) else nn.Upsample(size, mode="bilinear"),
        template.features,
        nn.Flatten(),
        template.classifier,
    ).to_empty(device="cpu")
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.reset_parameters()
    return network
