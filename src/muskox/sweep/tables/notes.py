"""The notes below a table: how its rows were measured, what its columns mean, and warnings."""

import re
from collections.abc import Iterable, Iterator

from muskox.errors import some
from muskox.files import last_part
from muskox.report import phrases
from muskox.sweep.spec import measures, small_study
from muskox.sweep.spec.plans import Plan
from muskox.sweep.tables.results import RowResult, TableResult

_WEAK = "weak-suite"


def make_notes(result: TableResult, plan: Plan) -> Iterator[str]:
    if plan.small:
        yield small_study.NOTE
    seeds = some([*map(str, plan.seeds)], 10)
    spread = f"mean ± sample deviation over the finished seeds of {seeds}"
    yield (
        f"Accuracy in percent: {spread if plan.seeds[1:] else f'seed {seeds} alone'}."
        + " In brackets: the published figure." * any(row.published for row in result.rows)
    )
    yield from _describe_scoring(result)
    if plan.changes:
        yield f"Changed from the study: {' '.join(plan.changes)}"
    if meanings := " ".join(_explain_measures(result)):
        yield meanings
    if result.table.note:
        yield result.table.note
    yield from _list_warnings(result)


def _describe_scoring(result: TableResult) -> Iterator[str]:
    """How the finished runs were measured. Rows that differ in this are named."""
    groups: dict[str, list[RowResult]] = {}
    for row in result.rows:
        if row.done:
            groups.setdefault(_describe_row(row), []).append(row)
    for terms, rows in groups.items():
        yield f"{_name_rows(rows, result)}: {terms}" if len(groups) > 1 else terms


def _describe_row(row: RowResult) -> str:
    done, score = row.done, row.done[0].final
    text = (
        f"Trained on {show_range(each.stored.trained_on for each in done)} images; clean on "
        f"{show_range(each.final.images for each in done)} {score.on} images"
    )
    if score.samples:
        suite = "chosen attacks" if score.suite == "custom" else f"the {score.suite} suite"
        samples = show_range(each.final.samples or 0 for each in done)
        threats = " or ".join(sorted({phrases.describe_threat(each.final) for each in done}))
        text += f"; {samples} attacked at {threats} with {suite}"
    if score.surrogate:
        text += f"; transfer from {_surrogate(score.surrogate)}"
    total, counts = done[0].spec.rounds[-1], [len(each.scores) for each in done]
    if row.table.by_round or max(counts) == 1:
        return f"{text}; after round {total}."
    return f"{text}; mean of the last {show_range(counts)} of {total} rounds."


def _surrogate(path: str) -> str:
    """Without the hash that tells one seed's surrogate from another's."""
    return re.sub(r"-[0-9a-f]{10}$", "", last_part(path))


def show_range(counts: Iterable[int]) -> str:
    values = sorted(counts)
    return f"{values[0]:,}" + (f" to {values[-1]:,}" if values[-1] != values[0] else "")


def _name_rows(rows: list[RowResult], result: TableResult) -> str:
    """The label that picks out these finished rows, or else a list of them."""
    for position, column in enumerate(result.table.columns):
        labels = dict.fromkeys(row.labels[position] for row in rows)
        matching = [each for each in result.rows if each.done and each.labels[position] in labels]
        if len(matching) == len(rows):
            return f"{column} {some([*labels], 12)}"
    return some([" / ".join(row.labels) for row in rows], 12)


def _explain_measures(result: TableResult) -> Iterator[str]:
    finals = [outcome.final for outcome in result.done]
    if measures.ROBUST in result.measures:
        yield "Robust is the share of images that survive every attack that was run."
        if any(_WEAK in score.codes for score in finals):
            yield "With attacks as weak as some of these, it is only an upper bound."
    if measures.BACKDOOR in result.measures:
        yield "Backdoor is how often its trigger succeeds, so less is better."
    if measures.MEAN in result.measures:
        used = [n for n in measures.ATTACKS if any(n in measures.extract(each) for each in finals)]
        over = f" ({', '.join(used)})" if used else ""
        yield f"Mean is the mean over the attacks{over}: FatCC's RA, and no robust accuracy."
    if any(name.endswith(measures.TRANSFER) for name in result.measures):
        yield "A transfer attack is made on another model; the column before it, on this one."


def _list_warnings(result: TableResult) -> Iterator[str]:
    warned: dict[str, list[RowResult]] = {}
    for row in result.rows:
        for code in set(row.warnings) - {_WEAK}:
            warned.setdefault(code, []).append(row)
    if warned.pop("collapsed", None):
        yield "† With at least one seed the model has collapsed, which is not robustness."
    if warned.pop("eps-lowered", None):
        yield "‡ At least one seed ended at a smaller eps, so set attack.eps to compare."
    for code, rows in sorted(warned.items()):
        yield f"Warning, {code.replace('-', ' ')}: {_name_rows(rows, result) or 'this run'}."
    if any(len(outcome.scores) < len(outcome.spec.rounds) for outcome in result.done):
        yield "Some earlier rounds are left out, since their runs did not keep those weights."
