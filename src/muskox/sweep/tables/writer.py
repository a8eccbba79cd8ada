"""Writing a study's results: Markdown, CSV, LaTeX, plots and one HTML page."""

import base64
from collections.abc import Sequence
from pathlib import Path

from muskox import files
from muskox.report import page
from muskox.sweep.spec.plans import Plan
from muskox.sweep.tables import csv_files, layout, markup, plots
from muskox.sweep.tables.results import TableResult


def write(plan: Plan, results: Sequence[TableResult], folder: Path) -> Path:
    """Gives the page's path."""
    sections = [(r, _write_tables(plan, r, folder), _write_plots(r, folder)) for r in results]
    files.write(folder / "runs.csv", csv_files.runs_csv(results, plan.changes))
    outcomes = [outcome for each in results for row in each.rows for outcome in row.outcomes]
    runs = {outcome.run for outcome in outcomes}
    html = page.load_template("sweep.html", "muskox.sweep.tables").render(
        plan=plan,
        sections=sections,
        runs=len(runs),
        finished=len(runs - {outcome.run for outcome in outcomes if not outcome.scores}),
        failed=sorted({outcome.run.path.name for outcome in outcomes if outcome.failure}),
        absent=(layout.NOT_RUN, layout.NOT_MEASURED),
    )
    files.write(folder / "index.html", html)
    return folder / "index.html"


def _write_tables(plan: Plan, result: TableResult, folder: Path) -> list[markup.TextTable]:
    name, tables = result.table.name, layout.lay_out(result, plan)
    markup.save(dict(zip((name, f"{name}:gaps"), tables, strict=False)), folder, name)
    files.write(folder / f"{name}.csv", csv_files.table_csv(result))
    if wide := layout.lay_out_wide(result, plan):
        markup.save({f"{name}:wide": wide}, folder / "wide", name)
    else:
        _delete_stale(folder, f"wide/{name}.md", f"wide/{name}.tex")
    return tables


def _write_plots(result: TableResult, folder: Path) -> list[tuple[str, str]]:
    """Gives each plot's title, and its SVG in base64."""
    start, pictures = f"plots/{result.table.name}", []
    for number, plot in enumerate(plots.make_plots(result), 1):
        from muskox.sweep.tables import charts

        svg, pdf = charts.draw(plot)
        files.write(folder / f"{start}-{number}.svg", svg)
        files.write(folder / f"{start}-{number}.pdf", pdf)
        pictures.append((plot.title, base64.b64encode(svg).decode()))
    for number in range(len(pictures) + 1, plots.MOST_PLOTS + 1):
        _delete_stale(folder, f"{start}-{number}.svg", f"{start}-{number}.pdf")
    return pictures


def _delete_stale(folder: Path, *names: str) -> None:
    """What an earlier command wrote would pass for this one's."""
    with files.writing(folder):
        for name in names:
            (folder / name).unlink(missing_ok=True)
