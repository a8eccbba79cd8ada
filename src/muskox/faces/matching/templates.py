"""Each person's template, the mean of their embeddings, and how far a face is from it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from muskox.faces.embeddings import unit
from muskox.faces.gallery.faces import FaceTable, Rows
from muskox.serving.predictor import Floats

# Times a person's spread: how near their photos come on average under another name, and one by one.
_SAME_PERSON, _SAME_FACE = 1.25, 1.7
_ENOUGH = 5  # photos. Fewer can be as far apart as two people are


@dataclass(frozen=True)
class Templates:
    names: NDArray[np.object_]
    sums: Floats  # of each person's embeddings
    owners: NDArray[np.intp]  # the template of each face
    vectors: Floats  # of each face

    @staticmethod
    def from_faces(faces: FaceTable) -> "Templates":
        names, owners = np.unique(faces.names, return_inverse=True)
        sums = np.zeros((len(names), faces.vectors.shape[1]), np.float32)
        np.add.at(sums, owners, faces.vectors)
        return Templates(names, sums, owners, faces.vectors)

    def distances(self, vectors: Floats) -> Floats:
        """One less the cosine: a row for each vector, and a column for each person."""
        if not (len(vectors) and len(self.names)):  # an empty group has no width either
            return np.empty((len(vectors), len(self.names)), np.float32)
        return 1 - vectors @ unit(self.sums).T

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.owners, minlength=len(self.names))

    @cached_property
    def to_own(self) -> Floats:
        """From each face to its person's other photos. It is infinite for an only photo."""
        rest = unit(self.sums[self.owners] - self.vectors)
        found = 1 - (self.vectors * rest).sum(axis=1)
        return np.where(self.counts[self.owners] > 1, found, np.float32(np.inf))

    @cached_property
    def spreads(self) -> Floats:
        """How far each person's photos usually are from the rest of them; 0 with one photo."""
        return np.nan_to_num(self.quantiles(self.to_own, 0.5), posinf=0)

    @property
    def reaches(self) -> Floats:
        """Within these a face is as like each person as their own photos are, under any model."""
        return _SAME_FACE * self.spreads

    @cached_property
    def gaps(self) -> Floats:
        """For each two people: from the photos of the one with fewer, to the other's template.

        It is infinite unless those come about as near as the other's own, as under a second name.
        """
        centres = unit(self.sums)
        gaps = self.distances((self.sums / self.counts[:, None]).astype(np.float32))
        is_near = (gaps <= _SAME_PERSON * self.spreads) | (centres @ centres.T > 1 - 1e-6)
        gaps[~is_near | (self.counts[:, None] > self.counts)] = np.inf
        np.fill_diagonal(gaps, np.inf)
        return np.minimum(gaps, gaps.T)

    @property
    def doubles(self) -> Rows:
        """For each two people, whether there are photos enough to say that they are one."""
        return (self.gaps < np.inf) & (np.maximum.outer(self.counts, self.counts) >= _ENOUGH)

    @cached_property
    def to_others(self) -> Floats:
        """From each face to every template. It is infinite for its own, and for a double of it."""
        found = self.distances(self.vectors)
        found[(self.doubles | np.eye(len(self.names), dtype=bool))[self.owners]] = np.inf
        return found

    @cached_property
    def misplaced(self) -> Rows:
        """For each face, whether it is more like another person's photos than its own person's."""
        own = self.to_own[:, None]
        is_near = self.to_others <= np.nan_to_num(own / 2, posinf=0)
        is_near |= self.to_others <= self.reaches
        return np.asarray((is_near & (self.to_others < own)).any(axis=1))

    def quantiles(self, values: Floats, share: float) -> Floats:
        """Of each person's `values`, which has one for each face."""
        firsts = self.counts.cumsum() - self.counts
        order = np.lexsort((values, self.owners))
        found: Floats = values[order][firsts + (share * (self.counts - 1)).astype(int)]
        return found
