"""The leaderboard's results file. `docs/formats.md` describes its format."""

import statistics
from pathlib import Path
from typing import Annotated

import filelock
from pydantic import Field

from muskox import files
from muskox.config.keys import Flat
from muskox.documents import Document, Record
from muskox.store.evaluations import Count, Interval, Share

FILE = "leaderboard.json"
SHIPPED = Path(__file__).parent / FILE


class Trial(Record):
    """One method on one data set at one skew."""

    data: str
    dirichlet: float
    lr: float
    clean: Share
    robust: Share
    interval: Interval
    samples: Count
    worst_client: Share
    megabytes: float
    seconds: float
    warnings: list[str]

    @property
    def is_collapsed(self) -> bool:
        return "collapsed" in self.warnings

    @property
    def task(self) -> str:
        return f"{self.data}, Dirichlet {self.dirichlet:g}"


class Entry(Record):
    name: str
    settings: Flat
    terms: str  # a hash of those that it was measured on
    trials: Annotated[list[Trial], Field(min_length=1)]

    @property
    def is_collapsed(self) -> bool:
        return any(trial.is_collapsed for trial in self.trials)

    def mean(self, figure: str) -> float:
        return statistics.fmean(getattr(trial, figure) for trial in self.trials)


class Entries(Document):
    entries: list[Entry] = Field(default=[])

    def merge(self, newer: list[Entry]) -> "Entries":
        """A newer entry takes the place of one with its name and terms."""
        by_name = {(each.name.casefold(), each.terms): each for each in (*self.entries, *newer)}
        return Entries(entries=[*by_name.values()])


def record(folder: Path, measured: list[Entry]) -> list[Entry]:
    """Adds these to a folder's own entries, and gives them all."""
    path = folder / FILE
    with files.writing(folder), filelock.FileLock(folder / f".{FILE}.lock"):
        every = (Entries.read_if_there(path) or Entries()).merge(measured)
        if measured:
            every.write(path)
    return every.entries
