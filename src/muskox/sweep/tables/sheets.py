"""A table in words, as Markdown, LaTeX and HTML all show it."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from muskox.errors import some
from muskox.files import last_part
from muskox.report import phrases
from muskox.sweep.spec import measures, small
from muskox.sweep.spec.plans import Plan
from muskox.sweep.spec.study import Labels
from muskox.sweep.tables import results, words
from muskox.sweep.tables.markup import Cell, Sheet
from muskox.sweep.tables.results import Estimate, RowResult, TableResult

NOT_RUN, FAILED, NOT_MEASURED = "not run", "failed", "not measured"
_WEAK = "weak-suite"
_MOST_COLUMNS = 48


def of(result: TableResult, plan: Plan) -> list[Sheet]:
    """The table, then the gaps between its rows, where it names any."""
    table = result.table
    rows = [
        [
            *map(Cell, line.labels),
            *(_cell(line, measure) for measure in result.measures),
            Cell(_seeds(line)),
        ]
        for line in result.lines
    ]
    heads = [*table.columns, *result.measures, "Seeds"]
    main = Sheet(table.title, heads, len(table.columns), rows, list(_notes(result, plan)))
    return [main, _gaps(result)] if result.gaps else [main]


def wide(result: TableResult, plan: Plan) -> Sheet | None:
    """As papers print it: a row for each value of the last axis, and the others side by side."""
    table, names = result.table, result.measures
    inner = len(table.axes[-1].names) if table.axes else 0
    split = len(table.columns) - inner
    groups: dict[Labels, dict[Labels, RowResult]] = {}
    for line in result.lines:
        groups.setdefault(line.labels[:split], {})[line.labels[split:]] = line
    # A group that was never run would only crowd the others.
    groups = {k: v for k, v in groups.items() if any(line.done for line in v.values())}
    if not groups or len(groups) * len(names) > _MOST_COLUMNS:
        return None
    labels = list(dict.fromkeys(line.labels[split:] for line in result.lines))
    columns = [_column(lines, labels, name) for lines in groups.values() for name in names]
    rows = [[*map(Cell, own), *cells] for own, *cells in zip(labels, *columns, strict=True)]
    heads = [*map(words.of_axis, table.columns[split:]), *names * len(groups)]
    titles = tuple(words.of_values(table.columns[:split], group) for group in groups if group)
    notes = [*_notes(result, plan), "The best mean in each column is bold."]
    counts = {len(line.done) for line in result.lines} - {0}
    notes += [f"Rows have {_span(counts)} finished seeds."] * (counts != {len(plan.seeds)})
    return Sheet(table.title, heads, inner, rows, notes, titles)


def _column(lines: dict[Labels, RowResult], labels: list[Labels], measure: str) -> list[Cell]:
    sign = -1 if measure == measures.BACKDOOR else 1
    means = {
        own: sign * round(figure.mean, 1)
        for own, line in lines.items()
        if (figure := line.figure(measure)) and "collapsed" not in line.warnings
    }
    best = max(means.values()) if len(means) > 1 else math.nan
    return [
        replace(_cell(lines[own], measure), is_best=means.get(own) == best)
        if own in lines
        else Cell(NOT_RUN)
        for own in labels
    ]


def _text(figure: Estimate, sign: str = "") -> str:
    deviation = "" if figure.deviation is None else f" ± {figure.deviation:.1f}"
    return f"{figure.mean:{sign}.1f}{deviation}"


def absence(*lines: RowResult) -> str:
    if all(line.done for line in lines):
        return NOT_MEASURED
    return FAILED if any(line.failed and not line.done for line in lines) else NOT_RUN


def _cell(line: RowResult, measure: str) -> Cell:
    figure, published = line.figure(measure), line.published.get(measure)
    text = _text(figure) if figure else absence(line)
    # A model that always gives one answer survives every attack on that class.
    marked = figure and measure != measures.CLEAN and "collapsed" in line.warnings
    return Cell(text + "†" * bool(marked), "" if published is None else _printed(published, line))


def _printed(figure: float, line: RowResult) -> str:
    """With as many decimals as the paper's table has."""
    every = [value for row in line.table.published.values() for value in row.values()]
    fine = sum(round(value, 1) != value for value in every)
    return (
        f"{figure:.2f}" if 2 * fine > len(every) or round(figure, 1) != figure else f"{figure:.1f}"
    )


def _seeds(line: RowResult) -> str:
    return f"{len(line.done)}" + (f", {len(line.failed)} failed" if line.failed else "")


def _gaps(result: TableResult) -> Sheet:
    names = measures.in_order(name for gap, *_ in result.gaps for name in gap.published)
    rows = []
    for gap, line, other in result.gaps:
        cells, seeds = [], 0
        for name in names:
            figure, count = results.difference(line, other, name)
            published, seeds = gap.published.get(name, math.nan), max(seeds, count)
            text = _text(figure, "+") if figure else absence(line, other)
            cells.append(Cell(text, "" if math.isnan(published) else f"{published:+g}"))
        rows.append([*map(Cell, (*gap.row, gap.over[-1])), *cells, Cell(str(seeds))])
    columns = [*result.table.columns, "Over"]
    note = "In points: one row less the other, seed by seed."
    if any(cell.published for row in rows for cell in row):
        note += " In brackets: the published gap."
    title = f"{result.table.title.partition(':')[0]}: gaps"
    return Sheet(title, [*columns, *names, "Seeds"], len(columns), rows, [note])


def _notes(result: TableResult, plan: Plan) -> Iterator[str]:
    if plan.small:
        yield small.NOTE
    seeds = some([*map(str, plan.seeds)], 10)
    spread = f"mean ± sample deviation over the finished seeds of {seeds}"
    yield (
        f"Accuracy in percent: {spread if plan.seeds[1:] else f'seed {seeds} alone'}."
        + " In brackets: the published figure." * any(line.published for line in result.lines)
    )
    yield from _terms(result)
    if plan.changes:
        yield f"Changed from the study: {' '.join(plan.changes)}"
    if meanings := " ".join(_meanings(result)):
        yield meanings
    if result.table.note:
        yield result.table.note
    yield from _cautions(result)


def _terms(result: TableResult) -> Iterator[str]:
    """How the finished runs were measured. Rows that differ in this are named."""
    groups: dict[str, list[RowResult]] = {}
    for line in result.lines:
        if line.done:
            groups.setdefault(_measured(line), []).append(line)
    for terms, lines in groups.items():
        yield f"{_which(lines, result)}: {terms}" if len(groups) > 1 else terms


def _measured(line: RowResult) -> str:
    done, score = line.done, line.done[0].final
    text = (
        f"Trained on {_span(each.stored.trained_on for each in done)} images; clean on "
        f"{_span(each.final.images for each in done)} {score.on} images"
    )
    if score.samples:
        suite = "chosen attacks" if score.suite == "custom" else f"the {score.suite} suite"
        samples = _span(each.final.samples or 0 for each in done)
        text += f"; {samples} attacked at {phrases.threat(score)} with {suite}"
    if score.surrogate:
        text += f"; transfer from {_surrogate(score.surrogate)}"
    total, counts = done[0].need.rounds[-1], [len(each.scores) for each in done]
    if line.table.by_round or max(counts) == 1:
        return f"{text}; after round {total}."
    return f"{text}; mean of the last {_span(counts)} of {total} rounds."


def _surrogate(path: str) -> str:
    """Without the hash that tells one seed's surrogate from another's."""
    return re.sub(r"-[0-9a-f]{10}$", "", last_part(path))


def _span(counts: Iterable[int]) -> str:
    values = sorted(counts)
    return f"{values[0]:,}" + (f" to {values[-1]:,}" if values[-1] != values[0] else "")


def _which(lines: list[RowResult], result: TableResult) -> str:
    """The label that picks out these finished rows, or else a list of them."""
    for position, column in enumerate(result.table.columns):
        labels = dict.fromkeys(line.labels[position] for line in lines)
        matching = [each for each in result.lines if each.done and each.labels[position] in labels]
        if len(matching) == len(lines):
            return f"{column} {some([*labels], 12)}"
    return some([" / ".join(line.labels) for line in lines], 12)


def _meanings(result: TableResult) -> Iterator[str]:
    finals = [outcome.final for outcome in result.done]
    if measures.ROBUST in result.measures:
        yield "Robust is the share of images that survive every attack that was run."
        if any(_WEAK in score.codes for score in finals):
            yield "With attacks as weak as some of these, it is only an upper bound."
    if measures.BACKDOOR in result.measures:
        yield "Backdoor is how often its trigger succeeds, so less is better."
    if measures.MEAN in result.measures:
        used = [
            n for n in measures.ATTACKS if any(n in measures.of_evaluation(each) for each in finals)
        ]
        over = f" ({', '.join(used)})" if used else ""
        yield f"Mean is the mean over the attacks{over}: FatCC's RA, and no robust accuracy."
    if any(name.endswith(measures.TRANSFER) for name in result.measures):
        yield "A transfer attack is made on another model; the column before it, on this one."


def _cautions(result: TableResult) -> Iterator[str]:
    warned: dict[str, list[RowResult]] = {}
    for line in result.lines:
        for code in set(line.warnings) - {_WEAK}:
            warned.setdefault(code, []).append(line)
    if warned.pop("collapsed", None):
        yield "† With at least one seed the model has collapsed, which is not robustness."
    for code, lines in sorted(warned.items()):
        yield f"Warning, {code.replace('-', ' ')}: {_which(lines, result) or 'this run'}."
    if any(len(outcome.scores) < len(outcome.need.rounds) for outcome in result.done):
        yield "Some earlier rounds are left out, since their runs did not keep those weights."
