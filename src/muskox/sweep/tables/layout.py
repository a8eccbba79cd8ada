"""A table's headings and cells as text, which Markdown, LaTeX and HTML all show."""

import math
from dataclasses import replace

from muskox.sweep.spec import measures
from muskox.sweep.spec.plans import Plan
from muskox.sweep.spec.study import Labels
from muskox.sweep.tables import axis_names
from muskox.sweep.tables.markup import Cell, TextTable
from muskox.sweep.tables.notes import make_notes, show_range
from muskox.sweep.tables.results import Estimate, RowResult, TableResult

NOT_RUN, FAILED, NOT_MEASURED = "not run", "failed", "not measured"
_MOST_COLUMNS = 48


def lay_out(result: TableResult, plan: Plan) -> list[TextTable]:
    """The table, then the gaps between its rows, where it names any."""
    table = result.table
    body = [
        [*map(Cell, row.labels), *(_cell(row, name) for name in result.measures), _seeds(row)]
        for row in result.rows
    ]
    heads = [*table.columns, *result.measures, "Seeds"]
    main = TextTable(table.title, heads, len(table.columns), body, list(make_notes(result, plan)))
    return [main, _gaps(result)] if result.gaps else [main]


def lay_out_wide(result: TableResult, plan: Plan) -> TextTable | None:
    """As papers print it: a row for each value of the last axis, and the others side by side."""
    table, names = result.table, result.measures
    inner = len(table.axes[-1].names) if table.axes else 0
    split = len(table.columns) - inner
    groups: dict[Labels, dict[Labels, RowResult]] = {}
    for row in result.rows:
        groups.setdefault(row.labels[:split], {})[row.labels[split:]] = row
    # A group that was never run would only crowd the others.
    groups = {k: v for k, v in groups.items() if any(row.done for row in v.values())}
    if not groups or len(groups) * len(names) > _MOST_COLUMNS:
        return None
    labels = list(dict.fromkeys(row.labels[split:] for row in result.rows))
    columns = [_column(rows, labels, name) for rows in groups.values() for name in names]
    body = [[*map(Cell, own), *cells] for own, *cells in zip(labels, *columns, strict=True)]
    heads = [*map(axis_names.name_axis, table.columns[split:]), *names * len(groups)]
    titles = tuple(axis_names.name_values(table.columns[:split], each) for each in groups if each)
    notes = [*make_notes(result, plan), "The best mean in each column is bold."]
    counts = {len(row.done) for row in result.rows} - {0}
    notes += [f"Rows have {show_range(counts)} finished seeds."] * (counts != {len(plan.seeds)})
    return TextTable(table.title, heads, inner, body, notes, titles)


def _column(rows: dict[Labels, RowResult], labels: list[Labels], measure: str) -> list[Cell]:
    sign = -1 if measure == measures.BACKDOOR else 1
    means = {
        own: sign * round(figure.mean, 1)
        for own, row in rows.items()
        if (figure := row.estimate(measure)) and not {"collapsed", "eps-lowered"} & {*row.warnings}
    }
    best = max(means.values()) if len(means) > 1 else math.nan
    return [
        replace(_cell(rows[own], measure), is_best=means.get(own) == best)
        if own in rows
        else Cell(NOT_RUN)
        for own in labels
    ]


def _show(figure: Estimate, sign: str = "") -> str:
    deviation = "" if figure.deviation is None else f" ± {figure.deviation:.1f}"
    return f"{figure.mean:{sign}.1f}{deviation}"


def explain_absence(*rows: RowResult) -> str:
    if all(row.done for row in rows):
        return NOT_MEASURED
    return FAILED if any(row.failed and not row.done for row in rows) else NOT_RUN


def _cell(row: RowResult, measure: str) -> Cell:
    figure, published = row.estimate(measure), row.published.get(measure)
    text = _show(figure) if figure else explain_absence(row)
    # A model that always gives one answer survives every attack on that class.
    marked = figure and measure != measures.CLEAN and "collapsed" in row.warnings
    return Cell(
        text + "†" * bool(marked) + "‡" * bool(figure and "eps-lowered" in row.warnings),
        "" if published is None else _show_published(published, row),
    )


def _show_published(figure: float, row: RowResult) -> str:
    """With as many decimals as the paper's table has."""
    every = [value for each in row.table.published.values() for value in each.values()]
    fine = sum(round(value, 1) != value for value in every)
    has_two = 2 * fine > len(every) or round(figure, 1) != figure
    return f"{figure:.2f}" if has_two else f"{figure:.1f}"


def _seeds(row: RowResult) -> Cell:
    return Cell(f"{len(row.done)}" + (f", {len(row.failed)} failed" if row.failed else ""))


def _gaps(result: TableResult) -> TextTable:
    names = measures.sort_names(name for gap, *_ in result.gaps for name in gap.published)
    body = []
    for gap, row, other in result.gaps:
        cells, seeds = [], 0
        for name in names:
            # Seed by seed, since the two runs of a seed share their split.
            upper, lower = row.by_seed(name), other.by_seed(name)
            differences = [upper[seed] - lower[seed] for seed in upper if seed in lower]
            figure, seeds = Estimate.from_values(differences), max(seeds, len(differences))
            published = gap.published.get(name, math.nan)
            text = _show(figure, "+") if figure else explain_absence(row, other)
            cells.append(Cell(text, "" if math.isnan(published) else f"{published:+g}"))
        body.append([*map(Cell, (*gap.row, gap.over[-1])), *cells, Cell(str(seeds))])
    columns = [*result.table.columns, "Over"]
    note = "In points: one row less the other, seed by seed."
    if any(cell.published for cells in body for cell in cells):
        note += " In brackets: the published gap."
    title = f"{result.table.title.partition(':')[0]}: gaps"
    return TextTable(title, [*columns, *names, "Seeds"], len(columns), body, [note])
