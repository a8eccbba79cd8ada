"""A small ResNet for aligned faces, trained from scratch."""

from collections.abc import Sequence

from torch import Tensor, nn

MIN_SIDE = 16  # four halvings
_FEATURES = 256


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        out: Tensor = self.norm(self.conv(x))
        return (out if shortcut is None else out + shortcut).relu()


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Layer(width, width), Layer(width, width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.second(self.first(x), x)
        return out


def build(shape: Sequence[int], classes: int) -> nn.Module:
    channels, height, width = shape
    return nn.Sequential(
        nn.Conv2d(channels, 32, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        Layer(32, 64),
        nn.MaxPool2d(2),
        _Residual(64),
        Layer(64, 128),
        nn.MaxPool2d(2),
        _Residual(128),
        Layer(128, 256),
        nn.MaxPool2d(2),
        nn.Flatten(),  # in an aligned face, place matters, and an average would lose it
        nn.Linear(256 * (height // MIN_SIDE) * (width // MIN_SIDE), _FEATURES, bias=False),
        nn.BatchNorm1d(_FEATURES),  # centred features can be compared by their direction
        nn.Linear(_FEATURES, classes),
    )
