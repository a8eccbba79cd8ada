"""The radius of a match: the cosine distance within which a stated share of strangers come."""

import bisect
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from muskox.serving.predictor import Floats

FEWEST_PEOPLE = 10
# In deviations, by the number of people who were measured; and on top of Student's own allowance.
_MARGINS, _STUDENT_MARGIN = {10: 1.0, 40: 0.85, 60: 0.33}, 0.2
_STEPS = 2**24  # between the distances 0 and 2


def has_enough_people(names: NDArray[np.object_], rate: float) -> bool:
    return len(set(names)) >= FEWEST_PEOPLE and len(names) >= math.ceil(1 / rate)


def margin(people: int) -> float:
    """How many deviations stricter a radius is than one that holds the rate on average.

    Households differ, and the rate is to hold for nine in ten. A small set of `people` also lacks
    look-alikes, the more so as it tends to come from one place. `benchmarks.door` measures both.
    """
    return float(np.interp(people, [*_MARGINS], [*_MARGINS.values()]))


def radius(names: NDArray[np.object_], distances: Floats, rate: float) -> float:
    """`distances` has a row for each stranger's face, and a column for each enrolled person.

    Where the two are the same person, it is infinite.
    """
    return min(empirical_radius(distances, rate), _predicted_radius(names, distances, rate))


def empirical_radius(distances: Floats, rate: float) -> float:
    nearest = np.sort(distances.min(axis=1))
    return float(nearest[max(0, int(rate * (len(nearest) + 1)) - 1)])


def _predicted_radius(names: NDArray[np.object_], distances: Floats, rate: float) -> float:
    """Student's prediction bound for a new stranger, summed over the enrolled people.

    Counting alone lets in too many: false accepts come from look-alikes, and a short list of
    people seldom has one. Here, more photos of the same people do not pass for more people.
    """
    from scipy.special import stdtr  # 30 MiB, which a measured model's service does without

    scores = fisher(distances)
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

    def share(radius: float) -> float:
        deviations = (centre - math.atanh(1 - radius)) / np.sqrt(variance)
        return float(stdtr(freedom, deviations + _STUDENT_MARGIN).sum())

    return widest_radius(share, rate)


def widest_radius(share_within: Callable[[float], float], rate: float) -> float:
    """The standard library searches, since scipy.optimize would add 48 MiB to the service."""
    step = 2 / _STEPS
    return step * bisect.bisect_right(range(1, _STEPS), rate, key=lambda n: share_within(n * step))


def fisher(distances: NDArray[np.floating]) -> NDArray[np.floating]:
    """Fisher's transformation of the cosines, after which they are nearly normal."""
    return np.asarray(np.arctanh((1 - distances).clip(-1 + 1e-6, 1 - 1e-6)))
