"""A model's impostor scores: the cosines between different people, measured once for its card."""

from statistics import NormalDist
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, model_validator

from muskox.faces.matching.threshold import fisher, margin, widest_radius
from muskox.serving.predictor import Floats

PHOTOS = (1, 3, 10)  # that a person has enrolled. Their mean lies nearer to everyone
SHARES = (0.5, 0.1, 0.01, 0.001)  # of strangers' faces
_NORMAL = NormalDist()
_DEVIATIONS = np.array([_NORMAL.inv_cdf(1 - share) for share in SHARES])
_FAR = 40.0  # deviations
_PRIOR_PEOPLE = 10  # strangers of a household's own count as much as the measurement

_Cosine = Annotated[float, Field(gt=-1, lt=1)]
_Row = tuple[_Cosine, _Cosine, _Cosine, _Cosine]


class StrangerScores(BaseModel, extra="forbid", frozen=True):
    people: Annotated[int, Field(ge=2)]  # who were measured
    cosines: tuple[_Row, _Row, _Row]  # for each of PHOTOS, those that each of SHARES exceeds

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if (np.diff(self.cosines) <= 0).any():
            raise ValueError("each row of cosines must rise")
        return self

    def radius(self, photos: NDArray[np.intp], rate: float, own: Floats, people: int) -> float:
        """The radius that lets in `rate` of strangers, given each person's number of `photos`.

        `own` has the distances of a household's own strangers, who are `people` in number.
        """
        counts, kinds, members = np.unique(photos, return_inverse=True, return_counts=True)
        curves, shift = [self._curve(count) for count in counts], 0.0
        if people:
            seen = [_z_scores(curve, own[:, kinds == n]).ravel() for n, curve in enumerate(curves)]
            # A few strangers say little about the rarest look-alikes, but much about the camera.
            excess = np.quantile(np.concatenate(seen), 1 - SHARES[1]) - _DEVIATIONS[1]
            # They only tighten: strangers unlike the household's would otherwise open the door.
            shift = max(0.0, float(excess)) * people / (people + _PRIOR_PEOPLE)
        shift += margin(self.people)

        def share(radius: float) -> float:
            shares = [_NORMAL.cdf(shift - float(_z_scores(c, np.array(radius)))) for c in curves]
            return float(members @ shares)

        return widest_radius(share, rate)

    def _curve(self, photos: int) -> NDArray[np.float64]:
        """Fisher's transformation of the cosines at SHARES."""
        places = -1 / np.array(PHOTOS)  # a mean's noise falls as 1 / photos
        scores = np.arctanh(self.cosines).T
        return np.array([np.interp(-1 / photos, places, each) for each in scores])


def _z_scores(curve: NDArray[np.float64], distances: NDArray[np.floating]) -> NDArray[np.float64]:
    """The tails are extrapolated linearly."""
    slope = (curve[-1] - curve[1]) / (_DEVIATIONS[-1] - _DEVIATIONS[1])
    known = np.r_[curve[0] - _FAR * slope, curve, curve[-1] + _FAR * slope]
    deviations = np.r_[-_FAR, _DEVIATIONS, _DEVIATIONS[-1] + _FAR]
    return np.asarray(np.interp(fisher(distances), known, deviations))


def measure_scores(names: NDArray[np.object_], vectors: Floats) -> StrangerScores:
    """Each person is enrolled from their first photos, and everyone else is a stranger to them."""
    people, rows = np.unique(names), []
    for photos in PHOTOS:
        cosines = []
        for person in people:
            own, others = vectors[names == person], vectors[names != person]
            for first in range(0, max(1, min(len(own) - photos + 1, PHOTOS[-1])), photos):
                total = own[first : first + photos].sum(axis=0)
                cosines.append(others @ (total / np.linalg.norm(total)))
        rows.append(np.quantile(np.concatenate(cosines), 1 - np.array(SHARES)).round(5).tolist())
    return StrangerScores.model_validate({"people": len(people), "cosines": rows})
