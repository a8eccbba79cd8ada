"""How near a face must come, so that only a stated share of strangers' faces do."""

import math

import numpy as np
from numpy.typing import NDArray

from muskox.serving.predictor import Floats

FEWEST_PEOPLE = 10
_HALVINGS = 24


def is_enough(names: NDArray[np.object_], rate: float) -> bool:
    return len(set(names)) >= FEWEST_PEOPLE and len(names) >= math.ceil(1 / rate)


def radius(names: NDArray[np.object_], distances: Floats, rate: float) -> float:
    """`distances` has a row for each stranger's face, and a column for each enrolled person.

    Where the two are the same person, it is infinite.
    """
    return min(counted(distances, rate), _predicted(names, distances, rate))


def counted(distances: Floats, rate: float) -> float:
    nearest = np.sort(distances.min(axis=1))
    return float(nearest[max(0, int(rate * (len(nearest) + 1)) - 1)])


def _predicted(names: NDArray[np.object_], distances: Floats, rate: float) -> float:
    """Student's prediction bound for a new stranger, summed over the enrolled people.

    Counting alone lets in too many: false accepts come from look-alikes, and a short list of
    people seldom has one. Here, more photos of the same people do not pass for more people.
    """
    from scipy.special import stdtr  # 30 MiB, which a measured model's service does without

    # Fisher's transformation, after which cosines are nearly normal.
    scores = np.arctanh((1 - distances).clip(-1 + 1e-6, 1 - 1e-6))
    scores[np.isinf(distances)] = np.nan
    _, owners, photos = np.unique(names, return_inverse=True, return_counts=True)
    groups = np.split(scores[owners.argsort(kind="stable")], photos.cumsum()[:-1])
    means = np.array([group.mean(axis=0, dtype=float) for group in groups])
    people = np.isfinite(means).sum(axis=0)
    between = np.nanvar(means, axis=0, ddof=1) * (1 + 1 / people)
    within = np.nanmean([group.var(axis=0) for group in groups], axis=0)
    variance = (between + within).clip(min=1e-12)
    # Satterthwaite's degrees of freedom, for a sum of two estimated variances.
    doubt = between**2 / (people - 1) + within**2 / max(1, len(names) - len(groups))
    freedom, centre = variance**2 / doubt.clip(min=1e-30), np.nanmean(means, axis=0)
    low, high = 0.0, 2.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        shares = stdtr(freedom, (centre - math.atanh(1 - middle)) / np.sqrt(variance))
        low, high = (middle, high) if shares.sum() <= rate else (low, middle)
    return low
