"""What a gallery holds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from muskox.errors import suggestion
from muskox.faces.gallery.faces import NO_FACES, EditError, FaceTable, Rows
from muskox.faces.matching.stranger_scores import StrangerScores

DEFAULT_RATE = 0.01
MAX_FACES = 20_000  # enrolled, and as many strangers
MAX_PEOPLE = 1_000


@dataclass(frozen=True)
class Gallery:
    model: str  # its fingerprint
    model_name: str
    rate: float = DEFAULT_RATE  # of false accepts
    people: FaceTable = NO_FACES
    strangers: FaceTable = NO_FACES
    scores: StrangerScores | None = None  # from the model's card
    revision: str = ""  # differs after every change
    previous: str | None = None  # the revision that undo brings back
    last_change: str = ""  # as a sentence
    is_undone: bool = False  # whether that change has been taken back
    removals: int = 0  # how often people were removed for good

    def photo_counts(self) -> dict[str, int]:
        """Of each enrolled person, in order of name."""
        return dict(sorted(Counter(self.people.names).items()))

    def find_person(self, name: str) -> tuple[str, Rows]:
        """Their name as it is spelt here, and their rows."""
        if not (rows := self.people.has_name([name])).any():
            enrolled = list(self.photo_counts())
            hint = suggestion(name, enrolled) if enrolled else "Nobody has been added yet."
            raise EditError(f"There is nobody called '{name}'. {hint}")
        return self.people.names[rows][0], rows

    def find_photos(self, name: str, ids: Sequence[str]) -> tuple[str, Rows]:
        name, rows = self.find_person(name)
        if missing := set(ids) - set(self.people[rows].ids):
            raise EditError(f"{name} has no photo {min(missing)}. Look at their photos again.")
        return name, rows & np.isin(self.people.ids, ids)

    def has_same_content(self, other: "Gallery") -> bool:
        return self.rate == other.rate and all(
            np.array_equal(getattr(ours, column), getattr(theirs, column))
            for ours, theirs in ((self.people, other.people), (self.strangers, other.strangers))
            for column in ("names", "digests", "set_aside")
        )
