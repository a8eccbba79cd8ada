"""Writing a study's results: Markdown, CSV, LaTeX, plots and one HTML page."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from muskox import files
from muskox.errors import printable
from muskox.sweep.spec.plans import Plan
from muskox.sweep.tables import csv_files, layout, markup, plots
from muskox.sweep.tables.markup import TextTable
from muskox.sweep.tables.results import TableResult


@dataclass(frozen=True)
class _Section:
    result: TableResult
    tables: list[TextTable]
    pictures: list[tuple[str, str]]  # each plot's title, and its SVG in base64


def write(plan: Plan, results: Sequence[TableResult], folder: Path) -> Path:
    """Gives the page's path."""
    sections = [_write_table(plan, result, folder) for result in results]
    files.write(folder / "runs.csv", csv_files.runs_csv(results, plan.changes))
    files.write(folder / "index.html", _render_page(plan, sections))
    return folder / "index.html"


def _write_table(plan: Plan, result: TableResult, folder: Path) -> _Section:
    name, tables, pictures = result.table.name, layout.lay_out(result, plan), []
    markup.save(dict(zip((name, f"{name}:gaps"), tables, strict=False)), folder, name)
    files.write(folder / f"{name}.csv", csv_files.table_csv(result))
    for number, plot in enumerate(plots.make_plots(result), 1):
        from muskox.sweep.tables import charts

        svg, pdf = charts.draw(plot)
        files.write(folder / "plots" / f"{name}-{number}.svg", svg)
        files.write(folder / "plots" / f"{name}-{number}.pdf", pdf)
        pictures.append((plot.title, base64.b64encode(svg).decode()))
    # What an earlier command wrote would pass for this one's.
    unused = range(len(pictures) + 1, plots.MOST_PLOTS + 1)
    stale = [f"plots/{name}-{number}.{suffix}" for number in unused for suffix in ("svg", "pdf")]
    if wide := layout.lay_out_wide(result, plan):
        markup.save({f"{name}:wide": wide}, folder / "wide", name)
    else:
        stale += [f"wide/{name}.md", f"wide/{name}.tex"]
    with files.writing(folder):
        for path in stale:
            (folder / path).unlink(missing_ok=True)
    return _Section(result, tables, pictures)


def _render_page(plan: Plan, sections: list[_Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [*map(jinja2.PackageLoader, ("muskox.sweep.tables", "muskox.report"))]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    outcomes = [o for each in sections for row in each.result.rows for o in row.outcomes]
    runs = {outcome.run for outcome in outcomes}
    failed = {outcome.run for outcome in outcomes if outcome.failure}
    unfinished = {outcome.run for outcome in outcomes if not outcome.scores}
    return environment.get_template("sweep.html").render(
        plan=plan,
        sections=sections,
        runs=len(runs),
        finished=len(runs - unfinished),
        failed=sorted(run.path.name for run in failed),
        absent=(layout.NOT_RUN, layout.NOT_MEASURED),
    )
