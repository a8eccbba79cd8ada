"""Which new photos to ask about: those that look like someone else, or unlike their person."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import FaceTable, Rows
from muskox.faces.matching.matcher import WIDEST_CERTAIN, Matcher
from muskox.faces.matching.templates import Templates
from muskox.serving.predictor import Floats

_FEWEST_PHOTOS = 3  # that can tell what a person looks like
# A photo is unlike its person past both of these, times their spread and times the radius.
_SPREADS, _RADII = 2.3, 1.35


def set_aside(gallery: Gallery, is_new: Rows) -> FaceTable:
    """The gallery's people, with the doubtful among the new photos set aside."""
    people, used = gallery.people, ~gallery.people.set_aside
    if not is_new.any():
        return people
    matcher, is_new = Matcher(gallery), is_new[used]
    doubted = people.set_aside.copy()
    doubted[used] = is_new & _find_doubtful(matcher, is_new)
    return replace(people, set_aside=doubted)


@dataclass(frozen=True)
class Doubt:
    name: str
    id: str
    is_set_aside: bool  # or else it is in use, as its person confirmed or an older muskox took it
    looks_like: str  # someone else, or else the empty string

    @property
    def reason(self) -> str:
        if self.looks_like:
            return f"looks like {self.looks_like}"
        return f"does not look like {self.name}"


def list_doubts(matcher: Matcher) -> list[Doubt]:
    people = matcher.gallery.people
    faces = FaceTable.concatenate(
        [people[people.set_aside], matcher.people[matcher.templates.misplaced]]
    )
    likes = matcher.resembled(faces.vectors, other_than=[*faces.names])
    # Where most of a name's photos are of one other person, so are its poorer ones.
    totals, pairs = Counter(people.names), Counter(zip(faces.names, likes, strict=True))
    usual = {name: like for (name, like), n in pairs.items() if like and 2 * n > totals[name]}
    likes = [like or usual.get(name, "") for name, like in zip(faces.names, likes, strict=True)]
    return list(map(Doubt, faces.names, faces.ids, faces.set_aside.tolist(), likes))


def _find_doubtful(matcher: Matcher, is_new: Rows) -> Rows:
    templates, radius = matcher.templates, matcher.calibration.radius
    owners, order = templates.owners, np.unique(templates.owners, return_index=True)[1]
    to_own, spreads, witnesses = _compare_with_own(matcher, is_new)
    is_unlike = (witnesses >= _FEWEST_PHOTOS) & (
        to_own > np.maximum(_SPREADS * spreads, _RADII * radius or WIDEST_CERTAIN)
    )
    # Of two names for one face the later is doubted, and so is the later of two only photos.
    is_earlier = order < order[:, None]
    is_double = (matcher.is_double & is_earlier).any(axis=1) & (np.bincount(owners, ~is_new) == 0)
    is_rival = is_earlier[owners[is_new]] | (to_own[is_new, None] < np.inf) & ~is_double
    is_rival[np.arange(len(is_rival)), owners[is_new]] = False
    distances = templates.distances(templates.vectors[is_new])
    to_rival = np.full_like(to_own, np.inf)
    to_rival[is_new] = distances.min(axis=1, where=is_rival, initial=np.inf)
    is_like_other = (to_rival <= radius) & (to_rival < to_own)
    digests = matcher.people.digests
    is_repeated = ~np.isin(np.arange(len(digests)), np.unique(digests, return_index=True)[1])
    doubtful: Rows = is_unlike | is_like_other | is_double[owners] | is_repeated
    return doubtful


def _compare_with_own(matcher: Matcher, is_new: Rows) -> tuple[Floats, Floats, Floats]:
    """For each face: its distance from its person's photos, their spread, and how many they are.

    The earlier photos alone judge, if they are enough: ten of a stranger vouch for each other.
    """
    now = matcher.templates
    to_own, spreads = now.to_own.copy(), now.spreads[now.owners]
    witnesses = (now.counts[now.owners] - 1).astype(np.float32)
    earlier = Templates.from_faces(matcher.people[~is_new])
    for person in np.flatnonzero(np.isin(earlier.names, [*{*matcher.people.names[is_new]}])):
        rows = is_new & (matcher.people.names == earlier.names[person])
        if earlier.counts[person] >= _FEWEST_PHOTOS:
            to_own[rows] = earlier.distances(now.vectors[rows])[:, person]
            spreads[rows] = earlier.spreads[person]
    return to_own, spreads, witnesses
