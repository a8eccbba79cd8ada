"""What a table's plots show: curves by round, lines along a numeric axis, or bars."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from muskox.config.values import number
from muskox.errors import MuskoxError
from muskox.sweep.spec import measures
from muskox.sweep.tables import axis_names
from muskox.sweep.tables.results import Estimate, RowResult, TableResult

MOST_PLOTS, _MOST_MEASURES, _MOST_SERIES = 24, 4, 48


@dataclass(frozen=True)
class Series:
    label: str
    points: list[tuple[float, Estimate]]
    published: list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    title: str
    across: str | None  # None for bars, whose positions are those of `ticks`
    series: list[Series]
    ticks: dict[float, str]
    more: int = 0  # rows that did not fit


def make_plots(result: TableResult) -> list[Plot]:
    drawn = (plot for plot in _plots(result) if any(each.points for each in plot.series))
    return list(islice(drawn, MOST_PLOTS))


def _plots(result: TableResult) -> Iterator[Plot]:
    """The last axis gives the lines or bars, and the others a panel for each of their values."""
    shown = result.measures
    if len(shown) > _MOST_MEASURES:
        shown = tuple(name for name in shown if name in {measures.CLEAN, measures.ROBUST}) or shown
    spans = _spans(result)
    across = None if result.table.by_round else _find_numeric_axis(result, spans)
    rest = [span for span in spans if across is None or span != [across]]
    inner, outer = (rest or [[]])[-1], [column for span in rest[:-1] for column in span]
    for panel, rows in _group_by(result, result.rows, outer).items():
        groups = _group_by(result, rows, inner)
        more = max(0, len(groups) - _MOST_SERIES)
        groups = dict(islice(groups.items(), _MOST_SERIES))
        if across is None and not result.table.by_round:
            bars = {float(n): group[0] for n, group in enumerate(groups.values())}
            series = [_series_along(measure, bars, measure) for measure in shown]
            ticks = dict(zip(bars, groups, strict=True))
            yield Plot(panel or "Accuracy", None, series, ticks, more)
            continue
        axis, ticks = "Round", {}
        if across is not None:
            axis = axis_names.name_axis(result.table.columns[across])
            ticks = {number(row.labels[across]): row.labels[across] for row in rows}
        for measure in shown:
            series = [_line(name or "Ours", own, measure, across) for name, own in groups.items()]
            yield Plot(f"{panel}: {measure}" if panel else measure, axis, series, ticks, more)


def _spans(result: TableResult) -> list[list[int]]:
    """The columns of each axis."""
    positions = iter(range(len(result.table.columns)))
    return [list(islice(positions, len(axis.names))) for axis in result.table.axes]


def _find_numeric_axis(result: TableResult, spans: list[list[int]]) -> int | None:
    for column, *others in reversed(spans):
        try:
            values = {number(row.labels[column]) for row in result.rows}
        except MuskoxError:
            continue
        if not others and len(values) > 1:
            return column
    return None


def _group_by(
    result: TableResult, rows: list[RowResult], columns: list[int]
) -> dict[str, list[RowResult]]:
    groups: dict[str, list[RowResult]] = {}
    for row in rows:
        axes, labels = ([each[n] for n in columns] for each in (result.table.columns, row.labels))
        groups.setdefault(axis_names.name_values(axes, labels), []).append(row)
    return groups


def _series_along(label: str, rows: dict[float, RowResult], measure: str) -> Series:
    placed = sorted(rows.items())
    return Series(
        label,
        [(x, figure) for x, row in placed if (figure := row.estimate(measure))],
        [(x, row.published[measure]) for x, row in placed if measure in row.published],
    )


def _line(label: str, rows: list[RowResult], measure: str, across: int | None) -> Series:
    """Along the column `across`, or else by round."""
    if across is not None:
        return _series_along(label, {number(row.labels[across]): row for row in rows}, measure)
    end, figures = rows[0].outcomes[0].spec.rounds[-1], rows[0].published
    published = [(float(end), figures[measure])] if measure in figures else []
    return Series(label, rows[0].curve(measure), published)
