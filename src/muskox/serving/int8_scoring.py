"""Scoring an int8 file. It has no gradients, so attacks follow its float model's."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from muskox.config.resolved import Resolved
from muskox.config.settings import replace
from muskox.evaluation.runs.held_out import HeldOut
from muskox.evaluation.runs.scorer import Scorer
from muskox.models.classifier import Classifier
from muskox.models.mixture import Mixture
from muskox.serving.predictor import Predictor
from muskox.store.evaluations import Evaluation
from muskox.store.run_folder import RunFolder


@dataclass(frozen=True)
class Int8Scores:
    evaluation: Evaluation
    refused: int  # of its images


class _Rounded(nn.Module):
    """The file's logits, with the float model's gradient (BPDA; Athalye et al., 2018)."""

    def __init__(self, exact: Classifier, file: Predictor) -> None:
        super().__init__()
        self.exact, self._run = exact, _in_torch(file)
        self.class_names, self.input_shape = exact.class_names, exact.input_shape
        self.classes = exact.classes

    def forward(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self._run(x)
        logits: Tensor = self.exact(x)
        return self._run(x) + (logits - logits.detach())


class _RoundedMixture(Mixture):
    """The file gives the clean answers. Attacks meet its robust part, as with any mixture."""

    run: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x)


def _in_torch(file: Predictor, open_set: bool = False) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        return torch.from_numpy(file.run(x.detach().contiguous().numpy(), open_set)[0])

    return run


def measure(
    folder: RunFolder,
    images: tuple[Resolved, HeldOut],
    model: Classifier | Mixture,
    file: Predictor,
    robust_part: Predictor,
) -> Int8Scores:
    """`robust_part` is the file of a mixture's robust model alone, or else the same file."""
    settings, held = replace(images[0], device="cpu"), images[1]
    scored: Classifier | Mixture = _Rounded(getattr(model, "robust", model), robust_part)  # type: ignore[arg-type, assignment]
    if isinstance(model, Mixture):
        scored = _RoundedMixture(scored, model.adviser, float(model.threshold))  # type: ignore[arg-type]
        scored.run = _in_torch(file)
    found = Scorer(folder, settings, scored, held, None).evaluate(scored, folder.model()[1].rounds)
    batches = held.images.batches(32, torch.device("cpu"))
    answers = torch.cat([_in_torch(file, True)(x).argmax(1) for x, _ in batches])
    return Int8Scores(found, int((answers == len(file.classes)).sum()))
