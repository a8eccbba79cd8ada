"""The check for a picture of no known class: its Mahalanobis distance from the nearest class."""

from torch import Tensor, nn
from torch.nn import functional

from muskox.models.adviser import Adviser
from muskox.state import Tensors


class UnknownCheck(nn.Module):
    """It goes by a reduced adviser's features, or without one by the model's own."""

    whitening: Tensor
    centres: Tensor
    threshold: Tensor

    def __init__(self, fitted: Tensors, adviser: Adviser | None) -> None:
        super().__init__()
        self.adviser = adviser
        for name in ("whitening", "centres", "threshold"):
            self.register_buffer(name, fitted[name])

    def forward(self, x: Tensor, features: Tensor) -> Tensor:
        """How far each image is past the threshold. `features` are the model's."""
        found = self.adviser.features(x) if self.adviser else functional.normalize(features)
        return measure_distance(found, self.whitening, self.centres) - self.threshold


def measure_distance(features: Tensor, whitening: Tensor, centres: Tensor) -> Tensor:
    """Its logarithm, which is close to normal among a model's own images."""
    middle = centres.mean(0)  # these sums of squares would lose their digits far from the origin
    z, centres = features @ whitening - middle, centres - middle
    nearest = (centres.square().sum(1) - 2 * z @ centres.T).argmin(1)
    return (z - centres[nearest]).square().sum(1).clamp(min=1e-2).log() / 2
