"""A sweep's figures as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from muskox.sweep.spec import measures
from muskox.sweep.tables import layout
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

    def fields(row: RowResult) -> Iterator[object]:
        yield from row.labels
        yield from (
            "done" if row.done else layout.explain_absence(row),
            len(row.done),
            len(row.failed),
        )
        for measure in result.measures:
            figure = row.estimate(measure)
            yield from (figure.mean, figure.deviation) if figure else (None, None)
            yield row.published.get(measure)

    head = [*result.table.columns, "status", "seeds", "failed", *heads]
    return _csv([head, *([*fields(row)] for row in result.rows)])


def runs_csv(results: Sequence[TableResult], changes: Sequence[str]) -> str:
    """The raw figures: a line for each scored round of each run in each table."""
    every = [f for result in results for each in result.done for f in each.figures.values()]
    names = measures.sort_names(name for figures in every for name in figures)
    terms = ("on", "images", "samples", "suite", "eps", "norm")
    facts = ("trained_on", "fingerprint", "seconds", "warnings", "changes")
    axes = list(dict.fromkeys(name for result in results for name in result.table.columns))
    head = ["table", "row", "seed", "run", "status", "round", *names, *terms, *facts]
    records: list[Sequence[object]] = [[*head, *(f"axis: {name}" for name in axes)]]

    def entries(outcome: SeedResult) -> Iterator[list[object]]:
        if outcome.failure:
            yield [layout.FAILED, *[None] * (1 + len(names) + len(terms) + len(facts))]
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

    for row in (row for result in results for row in result.rows):
        own = dict(zip(row.table.columns, row.labels, strict=True))
        for outcome in row.outcomes:
            start = [row.table.name, " / ".join(row.labels), outcome.seed, outcome.run.path.name]
            records += ([*start, *entry, *map(own.get, axes)] for entry in entries(outcome))
    return _csv(records)
