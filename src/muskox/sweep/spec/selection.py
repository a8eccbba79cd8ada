"""`--only` and `--data`: which rows run, and on which images."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from muskox.config import recipes
from muskox.config.keys import Flat
from muskox.config.values import letters, number
from muskox.errors import MuskoxError, some, suggestion
from muskox.files import last_part
from muskox.sweep.spec.study import Labels, Table

_TABLE = "table"


def make_filter(texts: Sequence[str], tables: Sequence[Table]) -> Callable[[Table, Labels], bool]:
    """A row must have one of the given values on each of the given axes."""
    offered: dict[str, dict[str, None]] = {}
    for table in tables:
        for row in table.rows():
            for name, label in _by_axis(table, row.labels).items():
                offered.setdefault(name, {})[label] = None
    wanted: dict[str, set[str]] = {}
    for text in texts:
        name, labels = _parse_condition(text, offered)
        wanted.setdefault(name, set()).update(labels)

    def keeps(table: Table, labels: Labels) -> bool:
        own = _by_axis(table, labels)
        return all(own.get(name) in values for name, values in wanted.items())

    return keeps


def _by_axis(table: Table, labels: Labels) -> dict[str, str]:
    return {_TABLE: table.name} | dict(zip(map(str.lower, table.columns), labels, strict=True))


def _parse_condition(text: str, offered: dict[str, dict[str, None]]) -> tuple[str, list[str]]:
    typed, equals, values = text.partition("=")
    if not equals:
        name = list(offered)[min(1, len(offered) - 1)]
        raise MuskoxError(
            f"--only takes AXIS=VALUE, such as {name}={next(iter(offered[name]))}, not '{text}'."
        )
    names = _match(typed, offered) or [
        name for name in offered if letters(name.rpartition(".")[2]) == letters(typed)
    ]
    if len(names) != 1:
        raise MuskoxError(f"--only: there is no axis '{typed}'. They are {some([*offered], 20)}.")
    labels, found = offered[names[0]], []
    for value in [values] if _match(values, labels) else values.split(","):
        if not (matches := _match(value, labels)):
            raise MuskoxError(f"--only: {names[0]} is never '{value}'. {suggestion(value, labels)}")
        found += matches
    return names[0], found


def _match(typed: str, labels: Iterable[str]) -> list[str]:
    return [label for label in labels if _normalise(label) == _normalise(typed)]


def _normalise(text: str) -> str | float:
    with suppress(MuskoxError):
        return number(text)
    return letters(text)


@dataclass(frozen=True)
class Substitute:
    name: str | None  # of a data set or of a row's label; None for the study's only data
    source: str

    def __str__(self) -> str:
        return (f"{self.name}=" if self.name else "") + last_part(self.source)

    def changes(self, labels: Labels, own: str, replaced: set[str], *, on_test: bool) -> Flat:
        """For the row with these labels, whose own data is `own`."""
        if self.name is None:
            return {"data.source": self.source} if own in replaced else {}
        if letters(self.name) not in map(letters, (own, *labels)):
            return {}
        changes: Flat = {"data.source": self.source}
        if own in recipes.DATA_SETS:  # the file takes the place of the study's share of it
            changes["data.share"] = 1
            if on_test:
                changes["data.validation"] = 0
        return changes


def parse_substitute(text: str, names: set[str]) -> Substitute:
    """`names` are the study's data sets and its labels."""
    name, equals, path = text.partition("=")
    if not equals or Path(text).expanduser().exists():
        return Substitute(None, _source(text))
    if letters(name) not in map(letters, names):
        hint = suggestion(name, sorted(names))
        raise MuskoxError(f"--data: the study has no data set '{name}'. {hint}")
    return Substitute(name, _source(path))


def _source(typed: str) -> str:
    return recipes.load(None, {"data.source": typed}).data.source


def find_replaced(sources: set[str]) -> set[str]:
    """What `--data PATH` stands in for: the data that a study leaves open, or its only data."""
    if recipes.NO_DATA in sources:
        return {recipes.NO_DATA}
    if len(sources) > 1:
        names = sorted(map(last_part, sources))
        raise MuskoxError(
            f"The study has several data sets ({some(names)}). Say which one the data replaces, "
            f"as in --data {names[0]}=PATH."
        )
    return sources
