"""Faces as a gallery keeps them, and the names that they may have."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muskox.errors import MuskoxError

UNKNOWN = "unknown"
MAX_NAME = 200
_SAME_PHOTO, _BATCH = 1 - 1e-6, 256

Rows = NDArray[np.bool_]


class EditError(MuskoxError):
    """A refusal in a household's words and with no path in it, so that the page can show it."""


@dataclass(frozen=True)
class FaceTable:
    """A table with a row for each face."""

    names: NDArray[np.object_]
    vectors: NDArray[np.float32]  # of unit length
    wobbles: NDArray[np.float32]  # how far a vector moves when its crop is nudged
    digests: NDArray[np.int64]  # of the crops, so that no photo counts twice
    trained: Rows  # whether the model has a class of that name
    set_aside: Rows  # it may be someone else, so it is not used until a person says otherwise
    pictures: NDArray[np.object_]  # JPEG bytes, which are empty once they are in the folder

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: Any) -> "FaceTable":
        return FaceTable(*(getattr(self, column)[rows] for column in _COLUMNS))

    @staticmethod
    def concatenate(parts: Sequence["FaceTable"]) -> "FaceTable":
        parts = [part for part in parts if len(part)] or [NO_FACES]
        return FaceTable(*(np.concatenate([getattr(p, name) for p in parts]) for name in _COLUMNS))

    @property
    def ids(self) -> list[str]:
        return [f"{digest % 2**48:012x}" for digest in self.digests.tolist()]

    def has_name(self, names: Sequence[str]) -> Rows:
        wanted = set(map(name_key, set(names)))
        spellings = {name for name in set(self.names) if name_key(name) in wanted}
        return np.array([name in spellings for name in self.names], bool)

    def spell(self, name: str) -> str:
        """As it is spelt here, if it is here."""
        return str(next(iter(self.names[self.has_name([name])]), name))

    def renamed(self, rows: Rows, name: str) -> "FaceTable":
        names = self.names.copy()
        names[rows] = name
        return replace(self, names=names)

    def same_people_as(self, others: "FaceTable") -> Rows:
        """By name, or by a photo in common."""
        return self.has_name([*others.names, *self.names[np.isin(self.digests, others.digests)]])

    def with_digests_from(self, stored: "FaceTable") -> "FaceTable":
        """A photo that is in `stored` takes its digest there: machines round crops differently."""
        digests = self.digests.copy()
        for first in range(0, len(self) if len(stored) else 0, _BATCH):
            cosines = self.vectors[first : first + _BATCH] @ stored.vectors.T
            (rows,) = np.nonzero(cosines.max(axis=1) > _SAME_PHOTO)
            digests[first + rows] = stored.digests[cosines[rows].argmax(axis=1)]
        return replace(self, digests=digests)

    def without_duplicates(self) -> "FaceTable":
        """Without repeated photos, and with each name as it was first spelt."""
        spelt: dict[str, str] = {}
        names = np.array([spelt.setdefault(name_key(name), name) for name in self.names], object)
        first: dict[tuple[str, int], int] = {}
        pictures = self.pictures.copy()
        for row, identity in enumerate(zip(names, self.digests, strict=True)):
            kept = first.setdefault(identity, row)
            pictures[kept] = pictures[kept] or pictures[row]  # an older gallery has none
        return replace(self, names=names, pictures=pictures)[list(first.values())]


_COLUMNS = [field.name for field in fields(FaceTable)]
NO_FACES = FaceTable(
    np.empty(0, object),
    np.empty((0, 0), np.float32),
    *(np.empty(0, kind) for kind in (np.float32, np.int64, bool, bool, object)),
)


def name_key(name: str) -> str:
    """Names that differ only in case or spacing are one person. Double Take lowers the case."""
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def check_name(typed: str) -> str:
    name = unicodedata.normalize("NFC", typed.strip())
    if not 1 <= len(name) <= MAX_NAME:
        raise EditError(f"A name needs 1 to {MAX_NAME} characters, not {len(name):,}.")
    if any(unicodedata.category(c) in {"Cc", "Cs", "Zl", "Zp"} for c in name):
        raise EditError(f"The name {name!a} has a control character in it. Leave that out.")
    if name_key(name) == UNKNOWN:
        raise EditError(f"'{name}' is what a stranger is called. Choose another name.")
    return name
