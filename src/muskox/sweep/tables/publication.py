"""Writing a study's results: Markdown, CSV, LaTeX, plots and one HTML page."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from muskox import files
from muskox.errors import printable
from muskox.sweep.spec.plans import Plan
from muskox.sweep.tables import formats, markup, plots, sheets
from muskox.sweep.tables.markup import Sheet
from muskox.sweep.tables.results import TableResult

PAGE = "index.html"


@dataclass(frozen=True)
class _Picture:
    alt: str
    uri: str


@dataclass(frozen=True)
class _Part:
    result: TableResult
    sheets: list[Sheet]
    pictures: list[_Picture]


def write(plan: Plan, results: Sequence[TableResult], folder: Path) -> None:
    sections, drawn = [], set()
    for result in results:
        name, parts, pictures = result.table.name, sheets.of(result, plan), []
        files.write(folder / f"{name}.md", "\n".join(map(markup.markdown, parts)))
        labelled = map(markup.latex, parts, (name, f"{name}:gaps"))
        files.write(folder / f"{name}.tex", "\n".join(labelled))
        _write_wide(sheets.wide(result, plan), folder / "wide", name)
        files.write(folder / f"{name}.csv", formats.table_csv(result))
        for number, plot in enumerate(plots.of(result), 1):
            drawn.add(path := folder / "plots" / f"{name}-{number}.svg")
            pictures.append(_draw(plot, path))
        sections.append(_Part(result, parts, pictures))
    with files.writing(folder):
        for result in results:  # plots of an earlier command would pass for this one's
            for number in range(1, plots.MOST_PLOTS + 1):
                if (path := folder / "plots" / f"{result.table.name}-{number}.svg") not in drawn:
                    path.unlink(missing_ok=True)
                    path.with_suffix(".pdf").unlink(missing_ok=True)
    files.write(folder / "runs.csv", formats.runs_csv(results, plan.changes))
    files.write(folder / PAGE, _page(plan, sections))


def _write_wide(sheet: Sheet | None, folder: Path, name: str) -> None:
    markdown, latex = folder / f"{name}.md", folder / f"{name}.tex"
    if sheet:
        files.write(markdown, markup.markdown(sheet))
        files.write(latex, markup.latex(sheet, f"{name}:wide"))
        return
    with files.writing(folder):
        markdown.unlink(missing_ok=True)
        latex.unlink(missing_ok=True)


def _draw(plot: plots.Plot, path: Path) -> _Picture:
    from muskox.sweep.tables import figures

    content, pdf = figures.drawn(plot)
    files.write(path, content)
    files.write(path.with_suffix(".pdf"), pdf)
    uri = f"data:image/svg+xml;base64,{base64.b64encode(content).decode()}"
    return _Picture(f"Plot of {plot.title}. The table above holds its final figures.", uri)


def _page(plan: Plan, sections: list[_Part]) -> str:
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
    outcomes = [o for each in sections for line in each.result.lines for o in line.outcomes]
    runs = {outcome.run for outcome in outcomes}
    failed = {outcome.run for outcome in outcomes if outcome.failure}
    unfinished = {outcome.run for outcome in outcomes if not outcome.scores}
    return environment.get_template("sweep.html").render(
        plan=plan,
        sections=sections,
        runs=len(runs),
        finished=len(runs - unfinished),
        failed=sorted(run.path.name for run in failed),
        absent=(sheets.NOT_RUN, sheets.NOT_MEASURED),
    )
