"""A model's predictions, and their figures: sensitivity, specificity, AUC and the confusion."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from muskox.data.images import Images
from muskox.evaluation.target import Target
from muskox.store.evaluations import ClassFigures, Confused, Figures, Tally

MOST_RANKED = 200  # classes. Above it there is no AUC, whose scores take too much memory
BINS = 128
_REACH = 4.0  # the bins cover log-odds to sinh(4), or 27, and are finest around 0

_Z = 1.959963984540054
ANY_CLASS = -1

Cells = Sequence[tuple[int, int, int]]


@dataclass(frozen=True)
class Predictions:
    labels: Tensor
    classes: Tensor
    odds: Tensor | None  # [N, classes]: the log-odds of each class against the others
    groups: Tensor | None = None  # each image's patient, or -1

    @property
    def correct(self) -> Tensor:
        return self.classes == self.labels

    @property
    def accuracy(self) -> float:
        return accuracy(self.correct)

    def take(self, rows: Tensor) -> "Predictions":
        odds, groups = (each if each is None else each[rows] for each in (self.odds, self.groups))
        return Predictions(self.labels[rows], self.classes[rows], odds, groups)

    def count_pairs(self) -> Counter[int]:
        """Ordered pairs of one patient's images: within each class, and under ANY_CLASS in all."""
        found = Counter[int]()
        if self.groups is not None:
            rows = [*zip(self.labels.tolist(), self.groups.tolist(), strict=True)]
            for (label, group), size in Counter(rows + [(ANY_CLASS, g) for _, g in rows]).items():
                found[label] += size * (size - 1) * (group >= 0)
        return +found

    def figures(self, names: Sequence[str]) -> Figures:
        aucs = {}
        if self.odds is not None:
            for label in self.labels.unique().tolist():
                aucs[label] = _auc((self.labels == label).numpy(), self.odds[:, label].numpy())
        return _figures(self._cells(), aucs, self.count_pairs(), names)

    def tally(self) -> Tally:
        """Counts that a coordinator can add up across sites."""
        scores = []
        if self.odds is not None:
            bins = ((self.odds.asinh() / _REACH + 1) * BINS / 2).long().clamp(0, BINS - 1)
            for label, column in enumerate(bins.T):
                codes, counts = (2 * column + (self.labels == label)).unique(return_counts=True)
                pairs = zip(codes.tolist(), counts.tolist(), strict=True)
                scores += [(label, code // 2, bool(code % 2), count) for code, count in pairs]
        return Tally(answers=list(self._cells()), scores=scores, pairs=self.count_pairs())

    def _cells(self) -> Cells:
        pairs = Counter(zip(self.labels.tolist(), self.classes.tolist(), strict=True))
        return [(*pair, count) for pair, count in sorted(pairs.items())]


def wilson(successes: int, trials: int, pairs: int = 0) -> tuple[float, float]:
    """The 95% interval of a share. Unlike the normal one, it holds near 0 and 1.

    Images of one patient, of which there are so many ordered `pairs`, may be right or wrong
    together. So the trials count as Kish's effective number of groups.
    """
    share, spread = successes / trials, _Z**2 * (trials + max(0, pairs)) / trials**2
    reach = (spread * (share * (1 - share) + spread / 4)) ** 0.5
    low, high = ((share + spread / 2 + side) / (1 + spread) for side in (-reach, reach))
    return max(0.0, low) if successes else 0.0, min(1.0, high) if successes < trials else 1.0


def accuracy(marks: Tensor) -> float:
    return int(marks.sum()) / len(marks)


def predict(target: Target, images: Images) -> Predictions:
    classes, odds = [], []
    for x, _ in images.batches(target.batch_size, target.device):
        classes.append((logits := target(x)).argmax(1).cpu())
        if target.classes <= MOST_RANKED:
            odds.append(log_odds(logits))
    return Predictions(
        images.labels, torch.cat(classes), torch.cat(odds) if odds else None, images.groups
    )


def classify(
    target: Target, images: Images, transform: Callable[[Tensor], Tensor] = lambda x: x
) -> Tensor:
    batches = images.batches(target.batch_size, target.device)
    return torch.cat([target(transform(x)).argmax(1).cpu() for x, _ in batches])


def log_odds(logits: Tensor) -> Tensor:
    """Unlike probabilities, they do not round to a tie near 1."""
    logits = logits.detach().cpu().double()
    best = logits.argmax(1, keepdim=True)
    own = logits.log_softmax(1)
    odds = own - (-own.exp()).log1p()
    rest = logits.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    return (
        odds.scatter(1, best, logits.gather(1, best) - rest).nan_to_num().clamp(-1e30, 1e30).float()
    )


def sum_tallies(tallies: Iterable[Tally], names: Sequence[str]) -> Figures:
    cells: Counter[tuple[int, int]] = Counter()
    scores: dict[int, list[tuple[int, bool, int]]] = {}
    pairs = Counter[int]()
    for tally in tallies:
        pairs.update(tally.pairs)
        for true, given, count in tally.answers:
            cells[true, given] += count
        for row in tally.scores:
            scores.setdefault(row[0], []).append(row[1:])
    aucs = {}
    for label, rows in scores.items():
        bins, is_positive, counts = np.array(rows).T
        aucs[label] = _auc(is_positive, bins, counts)
    return _figures([(*pair, count) for pair, count in sorted(cells.items())], aucs, pairs, names)


def _auc(
    is_positive: NDArray[Any], scores: NDArray[Any], counts: NDArray[Any] | None = None
) -> float | None:
    """The chance that a positive outscores a negative. A tie counts as half."""
    if is_positive.all() or not is_positive.any():
        return None
    ranks, weights = np.unique(scores, return_inverse=True)[1], 1 if counts is None else counts
    positives, negatives = (np.bincount(ranks, weights * (is_positive == k)) for k in (1, 0))
    wins = positives @ (negatives.cumsum() - negatives / 2)
    return min(1.0, float(wins / (positives.sum() * negatives.sum())))


def _figures(
    cells: Cells, aucs: dict[int, float | None], pairs: Counter[int], names: Sequence[str]
) -> Figures:
    held, answered, right = Counter[int](), Counter[int](), Counter[int]()
    for true, given, count in cells:
        held[true] += count
        answered[given] += count
        right[true] += count * (true == given)
    total, classes = held.total(), []
    for label, images in sorted(held.items()):
        others = total - images
        cleared = others - answered[label] + right[label]
        apart = min(pairs[ANY_CLASS] - pairs[label], others * (others - 1))  # or fewer
        classes.append(
            ClassFigures(
                name=names[label],
                images=images,
                right=right[label],
                sensitivity=right[label] / images,
                sensitivity_interval=wilson(right[label], images, pairs[label]),
                specificity=cleared / others if others else None,
                specificity_interval=wilson(cleared, others, apart) if others else None,
                precision=right[label] / answered[label] if answered[label] else None,
                auc=aucs.get(label),
            )
        )
    ranked = [row.auc for row in classes if row.auc is not None]
    return Figures(
        images=total,
        accuracy=right.total() / total,
        interval=wilson(right.total(), total, pairs[ANY_CLASS]),
        balanced=fmean(row.sensitivity for row in classes),
        auc=fmean(ranked) if ranked else None,
        classes=classes,
        unscored=[name for label, name in enumerate(names) if label not in held],
        confusion=[Confused(true=names[t], given=names[g], images=n) for t, g, n in cells],
    )
