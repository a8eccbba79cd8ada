"""Results as text for the terminal."""

from pathlib import Path

from rich.cells import cell_len, set_cell_size
from tabulate import tabulate

from muskox.errors import counted, one_line, printable
from muskox.report import phrases
from muskox.report.data_sheet import DataSheet
from muskox.report.phrases import percent
from muskox.store.evaluations import Evaluation, SiteRow
from muskox.store.records import Summary
from muskox.store.run_folder import RunFolder

_MOST_SITES, _MOST_CLASSES = 20, 30


def format_run(path: Path, summary: Summary) -> str:
    evaluation, folder = summary.evaluation, RunFolder(path)
    lines = _format_headline(evaluation) if evaluation else ["Not scored: no images were held out."]
    lines += _label("Adviser", phrases.describe_adviser(folder.trade()))
    if evaluation and (record := folder.record()):
        lines += _label("The model sees", phrases.describe_size(record.settings))
    lines += _format_by_site(summary.by_site) + (_format_by_class(evaluation) if evaluation else [])
    lines += _label("Privacy", phrases.describe_privacy(summary.privacy))
    lines += [phrases.describe_schedule_change(change) for change in summary.schedule_changes]
    if summary.skipped:
        lines.append(f"Skipped {counted(summary.skipped, 'unreadable picture')}; see run.json.")
    return _join_with_report(lines, path)


def format_data(sheet: DataSheet, page: Path) -> str:
    lines = [f"{name:<9}{one_line(text)}" for name, text in sheet.facts.items()]
    columns, shown = sheet.columns, sheet.classes[:_MOST_CLASSES]
    rows = [[one_line(n), *(f"{c[n]:,}" for c in columns.values())] for n in shown]
    table = tabulate(
        [["Class", *map(one_line, columns)], *rows],
        tablefmt="plain",
        colalign=["left", *["right"] * len(columns)],
        disable_numparse=True,
    )
    lines += ["", table]
    if more := len(sheet.classes) - len(shown):
        lines.append(f"and {more:,} more classes, which --json lists")
    return printable("\n".join([*lines, "", f"Contact sheet: {page}"]))


def format_evaluations(path: Path, evaluations: list[Evaluation]) -> str:
    first, *others = evaluations
    lines = _format_headline(first) + [_format_headline(each)[1] for each in others]
    if others:
        lines += _format_by_class(first, attacked=False)
    else:
        lines += _format_by_site(first.by_site) + _format_by_class(first) + _format_by_attack(first)
    return _join_with_report(lines, path)


def _label(name: str, text: str | None) -> list[str]:
    """A line, or none where there is nothing to say."""
    return [f"{name:<17}{text}"] if text else []


def _join_with_report(lines: list[str], path: Path) -> str:
    return "\n".join(map(one_line, [*lines, f"Report           {path / 'report.html'}"]))


def _format_by_attack(evaluation: Evaluation) -> list[str]:
    if not evaluation.samples or not (worst := evaluation.worst_class):
        return []
    lines = ["", "Accuracy under each attack (+ marks one that takes on the survivors above it)"]
    for row in evaluation.attacks:
        lines.append(f"  {'' if row.alone else '+ ':>2}{row.name:<24}{row.accuracy:6.1%}")
    if evaluation.suite == "fatcc":
        lines.append(f"    {'Mean, as in FatCC':<24}{phrases.fatcc_mean(evaluation):6.1%}")
    robust = f"{worst.name}: {percent(worst.robust)} robust, on {worst.samples:,} images"
    faults = (f"{phrases.CORRUPTIONS[k][0]} {v:.1%}" for k, v in evaluation.by_corruption.items())
    return [*lines, "", *_label("Worst class", robust), *_label("Corrupted", ", ".join(faults))]


def _format_by_site(rows: list[SiteRow]) -> list[str]:
    width = max((cell_len(one_line(row.site)) for row in rows), default=0)
    lines = [
        f"  {set_cell_size(one_line(r.site), max(13, width))}  {_format_site(r)}"
        for r in rows[:_MOST_SITES]
    ]
    if len(rows) > _MOST_SITES:
        lines.append(f"  and {len(rows) - _MOST_SITES:,} more sites")
    lines += _label("Worst site", phrases.describe_worst_site(rows))
    return lines + _label("Joining", phrases.describe_joining(rows))


def _format_by_class(evaluation: Evaluation, *, attacked: bool = True) -> list[str]:
    """Of two classes, the rarer is the one that people look for."""
    lines, clean = [], evaluation.clean_figures
    if clean and len(clean.classes) == 2:
        name = min(reversed(clean.classes), key=lambda row: row.images).name
        under = evaluation.attacked_figures if attacked else None
        same = (under and evaluation.sample_figures) or clean
        for title, figures in (("Clean", same), ("Under attack", under)):
            for row in (row for row in (figures.classes if figures else []) if row.name == name):
                auc = "" if row.auc is None else f", AUC {row.auc:.3f}"
                lines.append(
                    f"{title:<17}{name}: sensitivity {row.sensitivity:.1%} ({row.right:,} of "
                    f"{row.images:,}), specificity {percent(row.specificity)}{auc}"
                )
    if clean and len(clean.classes) > 2 and not clean.missed:
        lines += _label("Weakest class", phrases.describe_weakest(evaluation))
    lines += _label("Backdoor", phrases.describe_backdoor(evaluation))
    lines += _label("Mostly missed", phrases.describe_missed(evaluation))
    remarks = phrases.describe_unscored(evaluation), phrases.describe_left_out(evaluation)
    return [*lines, *filter(None, remarks)]


def _format_site(row: SiteRow) -> str:
    if not row.has_model:
        return "has not received the final model"
    if row.clean is None:
        return "keeps its own figures" if row.is_private else "holds no images out"
    robust = "" if row.robust is None else f", {row.robust:.1%} robust"
    alone = f"; alone {row.alone.clean:.1%}" if row.alone else ""
    if row.alone and robust:
        alone += f" and {percent(row.alone.robust)}"
    if row.sample_clean is not None and (samples := row.samples or 0) < row.images:
        robust = f"; on {samples:,} of them, {row.sample_clean:.1%} clean{robust}"
    elif row.samples and row.samples < row.images:
        robust += f" on {row.samples:,}"
    return f"{row.clean:.1%} clean on {row.images:,}{robust}{alone}"


def _format_headline(evaluation: Evaluation) -> list[str]:
    shown = evaluation.samples or evaluation.images
    whole = f" ({evaluation.clean:.1%} on all {evaluation.images:,})" * (shown < evaluation.images)
    images = f"{shown:,} {phrases.describe_images(evaluation)}"
    lines = [f"Clean accuracy   {evaluation.sample_clean:.1%}  on {images}{whole}"]
    if evaluation.robust is None:
        return [*lines, "Robust accuracy  not measured"]
    collapsed = ", but the model has collapsed" * evaluation.is_collapsed
    return [
        *lines,
        f"Robust accuracy  {evaluation.robust:.1%}  at {phrases.describe_threat(evaluation)}, "
        f"{phrases.describe_suite(evaluation)}, on the same images "
        f"(95% interval {phrases.format_interval(evaluation)}){collapsed}",
    ]
