"""Matching a face to an enrolled person. It needs no PyTorch.

A face matches the nearest template if that is within the gallery's radius, or an enrolled photo if
it is nearly the same picture.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import Rows
from muskox.faces.matching import calibration
from muskox.faces.matching.calibration import MIN_RADIUS
from muskox.faces.matching.templates import Templates
from muskox.serving.predictor import Floats

MATCH_CONFIDENCE = 0.6  # at the threshold, which is where Double Take starts to believe it
# The near-certain radius is at most each of these.
_WOBBLES, _SHARE_OF_GAP, WIDEST_CERTAIN = 2.0, 0.25, 0.15
_NEARLY = 1.1  # times the radius
_WARN_BELOW = 0.7  # of the calibrated radius


@dataclass(frozen=True)
class Match:
    nearest: str = ""  # empty where nobody is near enough
    confidence: float = 0.0

    @property
    def is_match(self) -> bool:
        return bool(self.nearest)


class Matcher:
    def __init__(self, gallery: Gallery) -> None:
        self.gallery, self.people = gallery, gallery.people[~gallery.people.set_aside]
        self.templates = Templates.from_faces(self.people)
        # A stranger who is enrolled would count as a false accept.
        self.strangers = gallery.strangers[~gallery.strangers.same_people_as(gallery.people)]
        self._from_strangers = self.templates.distances(self.strangers.vectors)
        self.calibration = calibration.calibrate(
            gallery, self.people, self.templates, self.strangers.names, self._from_strangers
        )
        self.calibrated = bool(self.calibration.radius)  # for the gallery's rate
        self.radius = self._tightened_radius() if self.calibrated else None
        self.certain_radius = self._near_certain_radius()

    def match(self, vectors: Floats, distances: Floats | None = None) -> list[Match]:
        """`distances` from the templates take the place of the vectors' own."""
        if not len(self.people):
            return [Match()] * len(vectors)
        rows = self.confidences(vectors, distances)
        names, best = self.templates.names[rows.argmax(axis=1)], rows.max(axis=1)
        return [
            Match(name, round(float(value), 4)) if value >= MATCH_CONFIDENCE else Match()
            for name, value in zip(names, best, strict=True)
        ]

    def confidences(self, vectors: Floats, distances: Floats | None = None) -> Floats:
        """A row for each vector, and a column for each person. MATCH and above is a match."""
        owners, to_photos = self.templates.owners, 1 - self.people.vectors @ vectors.T
        firsts = self.templates.counts.cumsum() - self.templates.counts
        radii = np.minimum.reduceat(to_photos[owners.argsort()], firsts).T / self.certain_radius
        if self.radius is not None:
            distances = self.templates.distances(vectors) if distances is None else distances
            radii = np.minimum(radii, distances / self.radius)
        confidences: Floats = 1 / (1 + radii.clip(min=0) * (1 / MATCH_CONFIDENCE - 1))
        return confidences

    def resembled(self, vectors: Floats, other_than: Sequence[str] = ()) -> list[str]:
        """The person whom each face matches or nearly does, or else the empty string."""
        if not (len(self.people) and len(vectors)):
            return [""] * len(vectors)
        names, distances = self.templates.names, self.templates.distances(vectors)
        reach = _NEARLY * self.radius if self.radius else self.templates.reaches
        is_near = (distances <= reach) | (self.confidences(vectors) >= MATCH_CONFIDENCE)
        if other_than:
            is_near &= np.array(other_than, object)[:, None] != names
        nearest = np.where(is_near, distances, np.inf).argmin(axis=1)
        return list(np.where(is_near.any(axis=1), names[nearest], ""))

    @cached_property
    def leave_one_out(self) -> tuple[int, int]:
        """How many enrolled photos match their person's other photos, and how many were tried."""
        own, others = self.templates.to_own, self.templates.to_others.min(axis=1, initial=np.inf)
        return int(((own <= (self.radius or 0)) & (own < others)).sum()), int((own < np.inf).sum())

    @property
    def is_double(self) -> Rows:
        """For each two people, whether they look like one person under two names."""
        if self.calibrated:
            return self.templates.gaps < _NEARLY * self.calibration.radius
        return self.templates.doubles

    @cached_property
    def doubles(self) -> list[tuple[str, str]]:
        """Names that look like one person. The second of each two has the more photos."""
        names, counts = self.templates.names, self.templates.counts
        pairs = np.argwhere(np.triu(self.is_double))[:10]  # enough to be going on with
        return [
            (names[a], names[b]) if counts[a] <= counts[b] else (names[b], names[a])
            for a, b in pairs
        ]

    def warnings(self) -> list[str]:
        if not len(self.gallery.people):
            return []
        found = [] if self.calibrated else [self.calibration.explanation]
        found += [
            f"{name} and {other} look like one person. If they are, run: "
            + shlex.join(["muskox", "faces", "merge", name, other])
            for name, other in self.doubles
        ]
        if self.is_tightened:
            found.append(
                "The enrolled people look much alike, as one camera or light can make them, so the "
                "threshold is stricter. Give `muskox faces enroll --strangers` photos from the "
                "same camera."
            )
        return found

    @property
    def is_tightened(self) -> bool:
        return self.radius is not None and self.radius < _WARN_BELOW * self.calibration.radius

    def _tightened_radius(self) -> float:
        """Keeps most enrolled people apart: they share a camera, which makes faces look alike.

        It takes quantiles, so that neither a few odd photos nor one odd person can move it.
        """
        nearest = self.templates.quantiles(self.templates.to_others.min(axis=1), 0.2)
        nearest[self.is_double.any(axis=1)] = np.inf
        apart = float(np.sort(nearest)[len(nearest) // 2]) - MIN_RADIUS
        return max(MIN_RADIUS, min(self.calibration.radius, apart))

    def _near_certain_radius(self) -> float:
        """The radius around each photo: as far as a shifted crop moves, and short of others."""
        if not len(self.people):
            return MIN_RADIUS
        to_others = self.templates.quantiles(self.templates.to_others.min(axis=1), 0.2)
        gap = float(min(to_others.min(), self._from_strangers.min(initial=np.inf)))
        wobble = float(np.median(self.people.wobbles))
        limits = (_WOBBLES * wobble, _SHARE_OF_GAP * gap, WIDEST_CERTAIN, self.radius or np.inf)
        return max(MIN_RADIUS, min(limits))
