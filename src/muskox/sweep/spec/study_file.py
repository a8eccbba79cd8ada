"""From a sweep file, or the name of a built-in study, to a `Study`."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from muskox import migrations
from muskox.config import keys, recipes, toml_file
from muskox.config.values import Whole, letters, one_of, read, reason
from muskox.errors import MuskoxError, suggestion
from muskox.sweep.spec import grids, measures
from muskox.sweep.spec.study import MAX_RUNS, PRESET, Gap, Labels, Study, Table

_STUDIES = Path(__file__).parent / "studies"
_STUDY_KEYS = ("seeds", "axes", "table")
_TABLE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
_NUMERALS = ("i", "ii", "iii", "iv", "v", "vi", "vii")

_Measure = Annotated[str, read(one_of(*measures.NAMES))]
_Text = Annotated[str, read(str)]


class _Published(BaseModel, extra="forbid"):
    measures: Annotated[list[_Measure], Field(min_length=1)]
    rows: list[list[Any]]


class _GapEntry(BaseModel, extra="allow"):  # the rest are figures
    row: list[Any]
    over: Any


class _TableEntry(BaseModel, extra="allow"):  # the rest are settings
    name: _Text
    title: _Text | None = None
    note: _Text = ""
    grid: Any = {}
    measures: list[_Measure] = []
    by_round: Annotated[Whole, Field(ge=0, le=1_000_000)] = 0
    published: _Published | None = None
    gaps: list[_GapEntry] = []


def list_studies() -> dict[str, str]:
    """The title of each study, and of each of its tables that can be asked for alone."""
    titles = {}
    for path in sorted(_STUDIES.glob("*.toml")):
        values = toml_file.read_toml(path)
        titles[path.stem] = values["title"]
        titles |= {f"{path.stem}-{each['name']}": each["title"] for each in values.get("table", [])}
    return titles


def load(typed: str) -> Study:
    path = Path(typed).expanduser()
    if path.suffix.lower() == ".toml" or path.is_file():
        return _read(path)
    # Panels are tables of their own: figure2 stands for figure2a, figure2b and figure2c.
    wanted = re.escape(_normalise_name(typed)) + r"((?<=\d)[a-z])?"
    names = [name for name in list_studies() if re.fullmatch(wanted, letters(name))]
    if not names:
        raise MuskoxError(
            f"'{typed}' is neither a .toml file nor a study. {suggestion(typed, list_studies())} "
            "muskox sweep --list shows them all."
        )
    paper, _, part = names[0].partition("-")
    study = _read(_STUDIES / f"{paper}.toml")
    if not part:
        return study
    chosen = tuple(table for table in study.tables if f"{paper}-{table.name}" in names)
    others = tuple(table for table in study.tables if table not in chosen)
    name = names[0] if len(names) == 1 else names[0][:-1]
    return replace(study, name=name, tables=chosen, others=others)


def _normalise_name(typed: str) -> str:
    """The papers write Table IV and Fig. 3."""
    text = re.sub(r"fig\.?(?=\d)", "figure", letters(typed))
    start, table, numeral = text.partition("table")
    return f"{start}{table}{_NUMERALS.index(numeral) + 1}" if numeral in _NUMERALS else text


def _read(path: Path) -> Study:
    values = migrations.settings(toml_file.read_toml(path))
    try:
        study = _read_study(values, path)
    except ValidationError as invalid:
        where = ".".join(part for part in invalid.errors()[0]["loc"] if isinstance(part, str))
        raise MuskoxError(f"In {path}: {where or 'table'}: {reason(invalid)[:300]}") from None
    except MuskoxError as error:
        raise MuskoxError(f"In {path}: {error}") from None
    for row in (row for table in study.tables for row in table.rows()):
        named = {key: value for key, value in row.settings.items() if key != PRESET}
        recipes.refuse_code_of_a_run(path, named)
    return study


def _read_study(values: dict[str, Any], path: Path) -> Study:
    lone_seed = [values.pop("seed", 0)]  # a recipe is a sweep of one run
    seeds = grids.parse_seeds(values.pop("seeds", lone_seed))
    named = grids.read_named_axes(values.pop("axes", {}), path.parent)
    title = str(values.pop("title", path.stem))
    entries = values.pop("table", None)
    if entries is None:
        entries, values = [{"name": "table", "title": title} | values], {}
    elif not isinstance(entries, list) or not entries:
        raise MuskoxError("Start each table with [[table]], in double brackets.")
    if misplaced := [key for key in _TableEntry.model_fields if key in values]:
        raise MuskoxError(f"'{misplaced[0]}' stands outside the tables. Move it into a [[table]].")
    common = _read_settings(values, path.parent)
    tables: dict[str, Table] = {}
    for number, given in enumerate(entries, 1):
        entry = {"name": f"table{number}"} | grids.require_table(given, "Each table")
        table = _read_table(_TableEntry.model_validate(entry), common, named, path.parent)
        if tables.setdefault(letters(table.name), table) is not table:
            raise MuskoxError(f"Two tables have the name '{table.name}'. Rename one.")
    return Study(name=path.stem, title=title, seeds=seeds, tables=tuple(tables.values()))


def _read_settings(values: dict[str, Any], folder: Path) -> keys.Flat:
    known = {key.partition(".")[0] for key in keys.fields()}
    own = [*_STUDY_KEYS, *_TableEntry.model_fields]
    for key in values:
        if key in _STUDY_KEYS:
            raise MuskoxError(f"'{key}' is for the whole file. Move it above the first table.")
        hint = suggestion(key, [*known, *own, "preset"])
        if key not in known and any(f"'{each}'" in hint for each in own):
            raise MuskoxError(f"There is no key '{key}'. {hint}")
    return grids.read_settings(values, folder)


def _read_table(
    entry: _TableEntry, common: keys.Flat, named: grids.NamedAxes, folder: Path
) -> Table:
    if not _TABLE_NAME.fullmatch(entry.name) or entry.name.lower() == "runs":
        raise MuskoxError(
            f"A table's name goes into file names, so '{entry.name}' will not do. Use up to 40 "
            "letters, digits and hyphens, other than 'runs', and put the rest in its title."
        )
    table = Table(
        name=entry.name,
        title=entry.name if entry.title is None else entry.title,
        note=" ".join(entry.note.split()),
        settings=common | _read_settings(entry.model_extra or {}, folder),
        axes=grids.read_axes(entry.grid, named, folder),
        measures=measures.sort_names(entry.measures),
        by_round=entry.by_round,
        published={},
        gaps=(),
    )
    if table.size > MAX_RUNS:
        raise MuskoxError(f"The grid has {table.size:,} rows, past the limit of {MAX_RUNS:,} runs.")
    rows = {row.labels for row in table.rows()}
    gaps = tuple(_read_gap(each, rows) for each in entry.gaps)
    published = dict(_read_published(entry.published, rows)) if entry.published else {}
    return replace(table, published=published, gaps=gaps)


def _read_gap(given: _GapEntry, rows: set[Labels]) -> Gap:
    row, over = _read_row(given.row, rows), _read_row([*given.row[:-1], given.over], rows)
    return Gap(row, over, _read_figures(given.model_extra or {}))


def _read_published(
    given: _Published, rows: set[Labels]
) -> Iterator[tuple[Labels, dict[str, float]]]:
    count = len(given.measures)
    for entry in given.rows:
        labels = _read_row(entry[:-count], rows)
        if len(entry) < count:
            raise MuskoxError(f"The published row {entry} needs {count} figure(s) at its end.")
        figures = _read_figures(dict(zip(given.measures, entry[-count:], strict=True)))
        yield labels, {name: figure for name, figure in figures.items() if not math.isnan(figure)}


def _read_row(values: list[Any], rows: set[Labels]) -> Labels:
    if (labels := tuple(map(grids.make_label, values))) not in rows:
        raise MuskoxError(
            f"The grid has no row {list(labels)}. Name one as the grid does: {list(min(rows))}."
        )
    return labels


def _read_figures(given: dict[str, Any]) -> dict[str, float]:
    for value in given.values():
        if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > 100:
            raise MuskoxError(f"{value!r} is not a figure in percent. Write it like 96.74, or nan.")
    return {one_of(*measures.NAMES)(name): float(value) for name, value in given.items()}
