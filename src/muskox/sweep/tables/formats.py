"""A sweep's figures as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from muskox.sweep.spec import measures
from muskox.sweep.tables import sheets
from muskox.sweep.tables.markup import one_line
from muskox.sweep.tables.results import RowResult, SeedResult, TableResult


def _csv(rows: Iterable[Sequence[object]]) -> str:
    def field(value: object) -> object:
        if isinstance(value, float):
            return f"{value:.6g}"
        if isinstance(value, str):  # a spreadsheet would run these as formulas
            return re.sub(r"^(?=[=+@-])", "'", one_line(value))
        return value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(field, row) for row in rows)
    return text.getvalue()


def table_csv(result: TableResult) -> str:
    parts = ("mean", "deviation", "published")
    heads = [f"{measure} {part}" for measure in result.measures for part in parts]

    def row(line: RowResult) -> Iterator[object]:
        yield from line.labels
        yield from ("done" if line.done else sheets.absence(line), len(line.done), len(line.failed))
        for measure in result.measures:
            figure = line.figure(measure)
            yield from (figure.mean, figure.deviation) if figure else (None, None)
            yield line.published.get(measure)

    head = [*result.table.columns, "status", "seeds", "failed", *heads]
    return _csv([head, *([*row(line)] for line in result.lines)])


def runs_csv(results: Sequence[TableResult], changes: Sequence[str]) -> str:
    """The raw figures: a line for each scored round of each run in each table."""
    every = [row for result in results for each in result.done for row in each.figures.values()]
    names = measures.in_order(name for figures in every for name in figures)
    terms = ("on", "images", "samples", "suite", "eps", "norm")
    facts = ("trained_on", "fingerprint", "seconds", "warnings", "changes")
    axes = list(dict.fromkeys(name for result in results for name in result.table.columns))
    head = ["table", "row", "seed", "run", "status", "round", *names, *terms, *facts]
    rows: list[Sequence[object]] = [[*head, *(f"axis: {name}" for name in axes)]]

    def entries(outcome: SeedResult) -> Iterator[list[object]]:
        if outcome.failure:
            yield [sheets.FAILED, *[None] * (1 + len(names) + len(terms) + len(facts))]
        for round_, score in outcome.scores.items():
            stored = outcome.stored
            yield [
                "done",
                round_,
                *map(outcome.figures[round_].get, names),
                *(getattr(score, term) for term in terms),
                *(stored.trained_on, stored.fingerprint[:12], stored.seconds),
                " ".join(score.codes),
                "; ".join(change.removeprefix("--").removeprefix("set ") for change in changes),
            ]

    for line in (line for result in results for line in result.lines):
        own = dict(zip(line.table.columns, line.labels, strict=True))
        for outcome in line.outcomes:
            start = [line.table.name, " / ".join(line.labels), outcome.seed, outcome.run.path.name]
            rows += ([*start, *entry, *map(own.get, axes)] for entry in entries(outcome))
    return _csv(rows)
