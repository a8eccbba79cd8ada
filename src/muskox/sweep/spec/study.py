"""A study as its file describes it: tables, each a grid of settings."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from muskox.config.keys import Flat

Labels = tuple[str, ...]
PRESET = "preset"  # may stand among the settings of a study, a table or a choice
MAX_RUNS = 10_000


@dataclass(frozen=True)
class Choice:
    labels: Labels
    settings: Flat


@dataclass(frozen=True)
class Axis:
    """Several names move together, as FLATS's n_a and ABR do."""

    names: Labels
    choices: tuple[Choice, ...]


@dataclass(frozen=True)
class Gap:
    """How far one row lies above another. A paper's text gives these for its plots."""

    row: Labels
    over: Labels
    published: dict[str, float]  # in points, and NaN where the paper gives none


@dataclass(frozen=True, kw_only=True)
class Table:
    name: str
    title: str
    note: str
    settings: Flat
    axes: tuple[Axis, ...]
    measures: tuple[str, ...]  # empty for whatever the runs measure
    by_round: int  # rounds between the points of its curves, or 0 for no curves
    published: dict[Labels, dict[str, float]]  # in percent
    gaps: tuple[Gap, ...]

    @property
    def columns(self) -> Labels:
        return tuple(name for axis in self.axes for name in axis.names)

    @property
    def size(self) -> int:
        return math.prod(len(axis.choices) for axis in self.axes)

    def rows(self) -> Iterator[Choice]:
        for choices in itertools.product(*(axis.choices for axis in self.axes)):
            yield join_choices([Choice((), self.settings), *choices])


@dataclass(frozen=True, kw_only=True)
class Study:
    name: str
    title: str
    seeds: tuple[int, ...]
    tables: tuple[Table, ...]
    others: tuple[Table, ...] = ()  # of the same paper, which may come to share these runs


def join_choices(choices: list[Choice]) -> Choice:
    """Where two choices give the same setting, the later one holds."""
    return Choice(
        tuple(label for choice in choices for label in choice.labels),
        {key: value for choice in choices for key, value in choice.settings.items()},
    )
