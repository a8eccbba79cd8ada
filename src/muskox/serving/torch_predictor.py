"""A run's PyTorch model, behind the same interface as its ONNX file."""

import hashlib
from pathlib import Path

import torch

from muskox.models.classifier import Classifier
from muskox.models.mixture import Mixture
from muskox.serving.predictor import Floats, Predictor
from muskox.store.run_folder import RunFolder


def from_classifier(classifier: Classifier | Mixture, run_folder: Path) -> Predictor:
    def run(x: Floats) -> tuple[Floats, Floats]:
        with torch.inference_mode():
            features, logits = classifier.features_and_logits(torch.from_numpy(x))
        return logits.numpy(), features.numpy()

    channels, height, width = classifier.input_shape
    card, shape = RunFolder.existing(run_folder).model()[1], (channels, height, width)
    return Predictor(
        card.classes,
        shape,
        _fingerprint(classifier),
        run,
        window=card.window,
        pad=card.pad,
        population=card.population,
    )


def _fingerprint(classifier: Classifier | Mixture) -> str:
    """Galleries and exported files keep it, so it must never change for the same run."""
    digest = hashlib.sha256(repr(list(classifier.input_shape)).encode())
    robust = classifier.robust if isinstance(classifier, Mixture) else classifier
    tensors = classifier.state_dict() | {"mean": robust.mean, "std": robust.std}
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()
