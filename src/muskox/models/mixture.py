"""A robust model that asks its adviser whenever it is not sure."""

import torch
from torch import Tensor, nn

from muskox.models.adviser import Adviser
from muskox.models.classifier import Classifier


class Mixture(nn.Module):
    """The robust model answers alone where its best logit leads by more than `threshold`.

    An image on which it keeps such a lead under attack is safe, whatever the adviser says.
    """

    threshold: Tensor

    def __init__(self, robust: Classifier, adviser: Adviser, threshold: float) -> None:
        super().__init__()
        self.robust, self.adviser = robust, adviser
        self.register_buffer("threshold", torch.tensor(threshold))
        self.class_names, self.input_shape = robust.class_names, robust.input_shape
        self.classes = robust.classes

    def forward(self, x: Tensor) -> Tensor:
        return self.features_and_logits(x)[1]

    def features(self, x: Tensor) -> Tensor:
        return self.robust.features(x)

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = self.robust.features_and_logits(x)
        is_unsure = measure_margin(logits) <= self.threshold
        if torch.compiler.is_exporting():  # shapes must not vary there
            return features, torch.where(is_unsure[:, None], blend(logits, self.adviser(x)), logits)
        if is_unsure.any():
            asked = blend(logits[is_unsure], self.adviser(x[is_unsure]))
            logits = logits.index_put((is_unsure,), asked)
        return features, logits


class WorstCase(nn.Module):
    """A mixture whose adviser the attacker controls. One more class wins wherever that is asked."""

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        self.robust, self._threshold = mixture.robust, float(mixture.threshold)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.robust(x)
        return torch.cat([logits, logits.topk(2).values[:, 1:] + self._threshold], 1)


def measure_margin(logits: Tensor) -> Tensor:
    best = logits.topk(2).values
    return best[:, 0] - best[:, 1]


def blend(logits: Tensor, advice: Tensor) -> Tensor:
    return (logits + advice) / 2
