"""The networks that robustness papers use: PreActResNet-18, and WRN-d-k.

He et al., arXiv 1603.05027, and Zagoruyko and Komodakis, arXiv 1605.07146.
"""

import re
from collections import OrderedDict

from torch import Tensor, nn

from muskox.errors import MuskoxError

_DEEPEST, _WIDEST = 106, 20


class PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        is_same = (inputs, stride) == (outputs, 1)
        self.shortcut = None if is_same else nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu()
        out: Tensor = self.conv2(self.relu(self.bn2(self.conv1(active))))
        shortcut: Tensor = x if self.shortcut is None else self.shortcut(active)
        return out + shortcut


def wide_name(typed: str) -> str | None:
    if not (found := re.fullmatch(r"wrn[ _-]?(\d+)[ _x-](\d+)", typed.lower())):
        return None
    depth, width = map(int, found.groups())
    if depth % 6 != 4 or not 10 <= depth <= _DEEPEST or not 1 <= width <= _WIDEST:
        raise MuskoxError(
            f"model.name: '{typed}' is no wide ResNet. Its depth is one of 10, 16, 22 and so on to "
            f"{_DEEPEST}, and its width is 1 to {_WIDEST}, as in wrn-28-10."
        )
    return f"wrn-{depth}-{width}"


def build(name: str, channels: int, classes: int) -> nn.Module:
    stem, widths, blocks = 64, [64, 128, 256, 512], 2
    if name.startswith("wrn"):
        depth, factor = map(int, name.split("-")[1:])
        stem, widths, blocks = 16, [16 * factor, 32 * factor, 64 * factor], (depth - 4) // 6
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(channels, stem, 3, 1, 1, bias=False)
    )
    for stage, (inputs, outputs) in enumerate(zip([stem, *widths], widths, strict=False), 1):
        first = PreActBlock(inputs, outputs, stride=min(stage, 2))
        rest = (PreActBlock(outputs, outputs, 1) for _ in range(blocks - 1))
        layers[f"layer{stage}"] = nn.Sequential(first, *rest)
    layers |= {
        "bn": nn.BatchNorm2d(widths[-1]),
        "relu": nn.ReLU(),
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(widths[-1], classes),
    }
    return nn.Sequential(layers)
