"""A sweep's figures as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from muskox.sweep.spec import measures
from muskox.sweep.tables import layout
from muskox.sweep.tables.markup import one_line
from muskox.sweep.tables.results import TableResult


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
    records: list[Sequence[object]] = [[*result.table.columns, "status", "seeds", "failed", *heads]]
    for row in result.rows:
        status = "done" if row.done else layout.explain_absence(row)
        fields: list[object] = [*row.labels, status, len(row.done), len(row.failed)]
        for measure in result.measures:
            figure = row.estimate(measure)
            fields += figure and figure.mean, figure and figure.deviation
            fields.append(row.published.get(measure))
        records.append(fields)
    return _csv(records)


def runs_csv(results: Sequence[TableResult], changes: Sequence[str]) -> str:
    """The raw figures: a line for each scored round of each run in each table."""
    every = [f for result in results for each in result.done for f in each.figures.values()]
    names = measures.sort_names(name for figures in every for name in figures)
    terms = ("on", "images", "samples", "suite", "eps", "norm")
    scored = ("round", *names, *terms, "trained_on", "fingerprint", "seconds", "warnings")
    axes = list(dict.fromkeys(name for result in results for name in result.table.columns))
    head = ["table", "row", "seed", "run", "status", *scored, "changes"]
    records: list[Sequence[object]] = [[*head, *(f"axis: {name}" for name in axes)]]
    changed = "; ".join(change.removeprefix("--").removeprefix("set ") for change in changes)
    for row in (row for result in results for row in result.rows):
        labels = [*map(dict(zip(row.table.columns, row.labels, strict=True)).get, axes)]
        for each in row.outcomes:
            start = [row.table.name, " / ".join(row.labels), each.spec.seed, each.run.path.name]
            if each.failure:
                records.append([*start, layout.FAILED, *[None] * len(scored), None, *labels])
            facts = each.stored.trained_on, each.stored.fingerprint[:12], each.stored.seconds
            for round_, score in each.scores.items():
                measured = [round_, *map(each.figures[round_].get, names)]
                how = [*(getattr(score, term) for term in terms), *facts, " ".join(score.codes)]
                records.append([*start, "done", *measured, *how, changed, *labels])
    return _csv(records)
