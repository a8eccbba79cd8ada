"""Matching a face to an enrolled person. It needs no PyTorch.

A face is compared with each person's template, the mean of their embeddings. It matches the
nearest one if that is within a radius, which `threshold` sets for the gallery as a whole.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from muskox.errors import counted
from muskox.faces.embeddings import unit
from muskox.faces.gallery import UNKNOWN, FaceTable, Gallery
from muskox.faces.matching import threshold
from muskox.faces.matching.stranger_scores import StrangerScores
from muskox.serving.predictor import Floats

MATCH_CONFIDENCE = (
    0.6  # the confidence at the threshold, which is where Double Take starts to believe it
)
_MIN_RADIUS = 1e-5  # a radius just above the rounding between batch sizes, and between runtimes
_WARN_BELOW = 0.7  # of the radius that the strangers gave
# The near-certain radius is at most each of these.
_WOBBLES, _SHARE_OF_GAP, _WIDEST_CERTAIN = 2.0, 0.25, 0.15


@dataclass(frozen=True)
class Templates:
    names: NDArray[np.object_]
    sums: Floats  # of each person's embeddings
    owners: NDArray[np.intp]  # the template of each face

    @staticmethod
    def from_faces(faces: FaceTable) -> "Templates":
        names, owners = np.unique(faces.names, return_inverse=True)
        sums = np.zeros((len(names), faces.vectors.shape[1]), np.float32)
        np.add.at(sums, owners, faces.vectors)
        return Templates(names, sums, owners)

    def distances(self, vectors: Floats) -> Floats:
        """One less the cosine: a row for each vector, and a column for each person."""
        if not (len(vectors) and len(self.names)):  # an empty group has no width either
            return np.empty((len(vectors), len(self.names)), np.float32)
        return 1 - vectors @ unit(self.sums).T


@dataclass(frozen=True)
class Match:
    nearest: str  # empty where nobody is enrolled
    confidence: float
    is_match: bool

    @property
    def identity(self) -> tuple[str, float]:
        return (self.nearest, self.confidence) if self.is_match else (UNKNOWN, 0.0)


class Matcher:
    def __init__(self, gallery: Gallery) -> None:
        self.gallery, self._people = gallery, gallery.people
        self._templates = Templates.from_faces(gallery.people)
        # A stranger who is enrolled would count as a false accept.
        self.strangers = gallery.strangers[~gallery.strangers.same_people_as(gallery.people)]
        self._from_strangers = self._templates.distances(self.strangers.vectors)
        self._to_others = self._distances_to_others()
        self._sampled_radius, self.explanation = self._calibrate()
        self.calibrated = bool(self._sampled_radius)  # for the gallery's rate
        if not self.calibrated and len(self._people) and gallery.threshold is not None:
            self._sampled_radius, self.explanation = (
                1 - gallery.threshold,
                self._explain_default_threshold(),
            )
        self.radius = self._tightened_radius() if self._sampled_radius else None
        self._certain_radius = self._near_certain_radius()

    def match(self, vectors: Floats) -> list[Match]:
        if not len(self._people):
            return [Match("", 0.0, False)] * len(vectors)
        rows = self.confidences(vectors)
        names, best = self._templates.names[rows.argmax(axis=1)], rows.max(axis=1)
        rounded = (round(value, 4) for value in best.tolist())
        return list(map(Match, names, rounded, (best >= MATCH_CONFIDENCE).tolist()))

    def identify(self, vectors: Floats) -> list[tuple[str, float]]:
        return [match.identity for match in self.match(vectors)]

    def confidences(self, vectors: Floats) -> Floats:
        """A row for each vector, and a column for each person. MATCH and above is a match."""
        owners, to_photos = self._templates.owners, 1 - self._people.vectors @ vectors.T
        order = owners.argsort()
        firsts = np.unique(owners[order], return_index=True)[1]
        radii = np.minimum.reduceat(to_photos[order], firsts).T / self._certain_radius
        if self.radius is not None:
            radii = np.minimum(radii, self._templates.distances(vectors) / self.radius)
        confidences: Floats = 1 / (1 + radii.clip(min=0) * (1 / MATCH_CONFIDENCE - 1))
        return confidences

    @cached_property
    def leave_one_out(self) -> tuple[int, int]:
        """How many enrolled photos match their person's other photos, and how many were tried."""
        owners, vectors = self._templates.owners, self._people.vectors
        tried = np.bincount(owners)[owners] > 1
        own = 1 - (vectors * unit(self._templates.sums[owners] - vectors)).sum(axis=1)
        matched = (own <= (self.radius or 0)) & (own < self._to_others.min(axis=1, initial=np.inf))
        return int((matched & tried).sum()), int(tried.sum())

    def warnings(self) -> list[str]:
        if not len(self._people):
            return []
        found = [] if self.calibrated else [self.explanation]
        if pair := self._confusable_pair():
            found.append(
                f"A photo of {pair[0]} looks too much like {pair[1]}, which makes the threshold "
                "stricter. If a photo is under the wrong name, or one person under two, remove "
                "them and enrol them again. Otherwise use strangers from the same camera."
            )
        return found

    def _distances_to_others(self) -> Floats:
        """From each enrolled face to every other person's template."""
        distances = self._templates.distances(self._people.vectors)
        distances[np.arange(len(distances)), self._templates.owners] = np.inf
        return distances

    def _calibrate(self) -> tuple[float, str]:
        """The radius, or 0 where there are too few people; and a sentence that explains it."""
        rate, untrained = self.gallery.rate, ~self._people.trained
        if not len(self._people):
            return 0, "Nobody is enrolled."
        if self.gallery.scores:
            return self._calibrate_from_scores(self.gallery.scores)
        samples = {
            "enrolled people": (self._people.names[untrained], self._to_others[untrained]),
            "strangers": (self.strangers.names, self._from_strangers),
        }
        radii = {
            kind: threshold.radius(names, distances, rate)
            for kind, (names, distances) in samples.items()
            if threshold.has_enough_people(names, rate)
        }
        if not radii:
            return 0, (
                f"There are too few people to set a threshold for {_percent(rate)} false accepts, "
                "and this model's scores for strangers have not been measured, "
                "so only near-certain matches are accepted: little more than the enrolled photos "
                f"themselves. It takes {math.ceil(1 / rate):,} photos of at least "
                f"{threshold.FEWEST_PEOPLE} people whom the model never trained on, and the "
                f"gallery has {len(self.strangers):,} photos of {len(set(self.strangers.names)):,} "
                "strangers. Give some to `muskox faces enroll --strangers`."
            )
        kind = min(radii, key=radii.__getitem__)
        names = samples[kind][0]
        return max(_MIN_RADIUS, radii[kind]), (
            f"The threshold is set for {_percent(rate)} false accepts, on {len(names):,} photos "
            f"of {len(set(names)):,} {kind}."
        )

    def _calibrate_from_scores(self, scores: StrangerScores) -> tuple[float, str]:
        rate, own, people = self.gallery.rate, self._from_strangers, len(set(self.strangers.names))
        radius = scores.radius(np.bincount(self._templates.owners), rate, own, people)
        if threshold.has_enough_people(self.strangers.names, rate):
            radius = min(radius, threshold.empirical_radius(own, rate))
        yours = f", and {counted(len(own), 'photo')} of {people:,} of yours" if people else ""
        return max(_MIN_RADIUS, radius), (
            f"The threshold is set for {_percent(rate)} false accepts, from this model's scores "
            f"for {scores.people:,} strangers{yours}."
        )

    def _explain_default_threshold(self) -> str:
        rate = self.gallery.rate
        return (
            "This model's scores for strangers have not been measured, so its maker's threshold is "
            f"used, and the share of strangers let in is unknown. To hold it to {_percent(rate)}, "
            f"give {math.ceil(1 / rate):,} photos of at least {threshold.FEWEST_PEOPLE} other "
            "people to `muskox faces enroll --strangers`."
        )

    def _tightened_radius(self) -> float:
        """Keeps the enrolled people apart. They share a camera, which makes faces look alike."""
        to_others = np.sort(self._to_others.min(axis=1))
        apart = float(to_others[int(self.gallery.rate * len(to_others))]) - _MIN_RADIUS
        return max(_MIN_RADIUS, min(self._sampled_radius, apart))

    def _near_certain_radius(self) -> float:
        """The radius around each photo: as far as a shifted crop moves, and short of others."""
        if not len(self._people):
            return _MIN_RADIUS
        gap = float(min(self._to_others.min(), self._from_strangers.min(initial=np.inf)))
        wobble = float(np.median(self._people.wobbles))
        limits = (_WOBBLES * wobble, _SHARE_OF_GAP * gap, _WIDEST_CERTAIN, self.radius or np.inf)
        return max(_MIN_RADIUS, min(limits))

    def _confusable_pair(self) -> tuple[str, str] | None:
        names, digests = self._people.names, self._people.digests
        values, counts = np.unique(digests, return_counts=True)
        if counts.max() > 1:  # one photo under two names
            first, second, *_ = names[digests == values[counts.argmax()]]
            return first, second
        if self.radius is None or self.radius >= _WARN_BELOW * self._sampled_radius:
            return None
        face, person = np.unravel_index(self._to_others.argmin(), self._to_others.shape)
        return names[face], self._templates.names[person]


def _percent(rate: float) -> str:
    return f"{100 * rate:.3g}%"
