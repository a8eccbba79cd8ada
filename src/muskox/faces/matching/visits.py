"""Judging the frames of a visit together, so that standing at the door gives no extra tries.

Cameras do not say which frames are one visit. So a face is put with the recent ones that look like
it, and it matches only if they, on average, are within the radius too.
"""

import threading
from collections import deque
from dataclasses import dataclass

import numpy as np

from muskox.faces.matching.matcher import Match, Matcher
from muskox.serving.predictor import Floats

SECONDS, _MOST_FACES = 120, 512
_SAME_FACE = 1.7  # times the radius: two single photos are farther apart than one and a mean
_BEYOND_DOUBT = 0.65  # times the radius. Such a face needs no others, who may be of a look-alike
_RETRY = 1.1  # lengthens the mean, which would otherwise stray within the radius now and then


@dataclass(frozen=True)
class _Seen:
    time: float
    vector: Floats
    name: str  # of the person whom it matched, if any


class Visits:
    def __init__(self) -> None:
        self._seen: deque[_Seen] = deque(maxlen=_MOST_FACES)
        self._lock = threading.Lock()

    def match(self, matcher: Matcher, vectors: Floats, now: float) -> list[Match]:
        """`vectors` are the faces of one frame, and `now` is in seconds."""
        self.forget(now - SECONDS)
        with self._lock:
            distances = matcher.templates.distances(vectors)
            if matcher.radius is not None and self._seen:
                for row, vector in enumerate(vectors):
                    distances[row] = self._pool(matcher, matcher.radius, vector, distances[row])
            matches = matcher.match(vectors, distances)
            for vector, match in zip(vectors, matches, strict=True):
                self._seen.append(_Seen(now, vector, match.nearest))
        return matches

    def forget(self, before: float) -> None:
        with self._lock:
            while self._seen and self._seen[0].time < before:
                self._seen.popleft()

    def _pool(self, matcher: Matcher, radius: float, vector: Floats, own: Floats) -> Floats:
        """A face's distances from the templates, given its `own` and the recent faces'."""
        seen = np.stack([each.vector for each in self._seen])
        names, apart = np.array([each.name for each in self._seen], object), 1 - seen @ vector
        # A face that matched anyone else is left out: sisters look alike, and come home together.
        refused, matched = (
            (apart <= _SAME_FACE * radius) & (names == name)
            for name in ("", matcher.templates.names[own.argmin()])
        )
        if not refused.any():
            return own
        # A look-alike who follows a member is more like their own refused frames than the member's.
        is_in = matched.any() and apart[matched].mean() < apart[refused].mean()
        others = matcher.templates.distances(seen[refused | matched if is_in else refused])
        means = np.vstack([own, others]).mean(axis=0) * (1 if is_in else _RETRY)
        # Never nearer than its own frame, or a stranger could get in on a member's frames.
        return np.where(own <= _BEYOND_DOUBT * radius, own, np.maximum(own, means))
