"""What is known about each picture of a folder, before any is read."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from muskox.data.images import Indices, Part
from muskox.data.readers.folder.file_tree import Listing


class Column:
    """A name, or none, for each picture. Each name is held once."""

    def __init__(self, rows: int) -> None:
        self.codes: NDArray[np.int32] = np.full(rows, -1, np.int32)
        self.names: list[str] = []
        self._known: dict[str, int] = {}

    def __getitem__(self, row: int) -> str | None:
        return self.names[code] if (code := self.codes[row]) >= 0 else None

    def __setitem__(self, row: int, name: str | None) -> None:
        if name is not None and name not in self._known:
            self._known[name] = len(self.names)
            self.names.append(name)
        self.codes[row] = -1 if name is None else self._known[name]

    def among(self, rows: Indices | NDArray[np.bool_]) -> list[str]:
        return sorted(self.names[code] for code in np.unique(self.codes[rows]) if code >= 0)

    def positions(self, rows: Indices, position: dict[str, int]) -> Indices:
        return np.array([*(position.get(name, -1) for name in self.names), -1])[self.codes[rows]]


@dataclass
class Index:
    """A picture that is not to be used has no label."""

    listing: Listing
    tables: list[str] = field(default_factory=list)  # those that gave labels
    grouped_by: str | None = None  # in words
    likely_groups: str | None = None  # a column that may name them
    spellings: dict[str, str] = field(default_factory=dict)  # the first of each site's

    def __post_init__(self) -> None:
        rows = len(self.listing.pictures)
        self.labels, self.sites, self.groups = Column(rows), Column(rows), Column(rows)
        self.parts = np.full(rows, Part.TRAIN, np.int8)

    @property
    def used(self) -> Indices:
        return np.flatnonzero(self.labels.codes >= 0)
