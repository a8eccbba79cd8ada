"""The HTML page: one file that needs no network and runs no script."""

from collections.abc import Sequence
from functools import cache

import jinja2

from muskox.config.values import show_radius
from muskox.errors import printable
from muskox.files import last_part
from muskox.report import comparison, curves, phrases, pictures, style
from muskox.report.data_sheet import DataSheet
from muskox.report.reported_run import ReportedRun


def render(runs: Sequence[ReportedRun]) -> str:
    return load_template("run.html" if len(runs) == 1 else "comparison.html").render(runs=runs)


def render_data(sheet: DataSheet, warnings: Sequence[str]) -> str:
    return load_template("data.html").render(sheet=sheet, warnings=warnings)


@cache
def load_template(name: str, *packages: str) -> jinja2.Template:
    """The templates of other `packages` can build on the report's."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*map(jinja2.PackageLoader, (*packages, "muskox.report"))]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_make_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (comparison, curves, phrases, pictures, style)
    environment.globals.update({each.__name__.rpartition(".")[2]: each for each in helpers})
    environment.filters.update(
        percent=phrases.percent, radius=show_radius, last_part=last_part, commas="{:,}".format
    )
    return environment.get_template(name)


def _make_printable(value: object) -> object:
    """A file name may hold bytes that are not text, which could not be saved as UTF-8."""
    return printable(value) if type(value) is str and not value.isprintable() else value
