"""From a study and the command's options to the runs that each row needs."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path

from muskox import events, plugin_loader
from muskox.config import conventions, keys, names, recipes
from muskox.config.keys import Flat
from muskox.config.settings import Settings
from muskox.config.values import AUTO
from muskox.data.pool import Survey
from muskox.data.request import Request
from muskox.data.sources import open_source
from muskox.errors import MuskoxError
from muskox.files import last_part
from muskox.methods import registry
from muskox.sweep.spec import grids, selection, small_study, snapshot
from muskox.sweep.spec.run_specs import RunSpec, make_spec
from muskox.sweep.spec.study import MAX_RUNS, PRESET, Choice, Labels, Study, Table
from muskox.training.setup import photos, private, warm_start


@dataclass(frozen=True, kw_only=True)
class SweepRequest:
    changes: Flat = field(default_factory=dict)
    data: Sequence[str] = ()
    only: Sequence[str] = ()
    seeds: str | None = None
    small: bool = False


@dataclass(frozen=True)
class Row:
    labels: Labels
    specs: tuple[RunSpec, ...]  # one for each seed
    selected: bool


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    title: str
    seeds: tuple[int, ...]
    tables: list[tuple[Table, list[Row]]]
    kept_rounds: dict[str, set[int]]  # by run, the rounds that some table of the file scores
    small: bool
    changes: list[str]  # as the results state them
    outdated: list[str]  # the presets that have changed since the folder was made

    def wanted(self) -> Iterator[tuple[Table, Row, RunSpec]]:
        """Seed by seed, so that a sweep that is stopped early has figures in every row."""
        for position in range(len(self.seeds)):
            for table, rows in self.tables:
                yield from ((table, row, row.specs[position]) for row in rows if row.selected)


def plan(study: Study, request: SweepRequest, out: Path | None = None) -> Plan:
    """With the presets and defaults of the sweep's folder, if `out` is one already."""
    changes = dict(request.changes)
    seeds = _choose_seeds(study, request, changes.pop("seed", None))
    tidy = grids.normalise(changes)
    if (count := sum(table.size for table in study.tables) * len(seeds)) > MAX_RUNS:
        raise MuskoxError(
            f"These are {count:,} runs, and one sweep holds at most {MAX_RUNS:,}. Use fewer seeds, "
            "or split the grid into several files with the same --out."
        )
    for table in study.tables:
        _refuse_merged_rows(table, tidy)
    every = (*study.tables, *study.others)
    tables = [small_study.shrink_table(each) if request.small else each for each in every]
    shown = tables[: len(study.tables)]
    selects = selection.make_filter(request.only, shown)
    resolver = _Resolver(shown, request, changes, out)

    def plan_row(table: Table, row: Choice) -> Row:
        return Row(row.labels, resolver.resolve(table, row, seeds), selects(table, row.labels))

    planned = [(table, [plan_row(table, row) for row in table.rows()]) for table in tables]
    if unknown := resolver.options - resolver.taken:
        raise MuskoxError(f"No row's method has the option {min(unknown)}. Check its spelling.")
    kept: dict[str, set[int]] = {}
    for spec in (spec for _, rows in planned for row in rows for spec in row.specs):
        kept.setdefault(spec.run_key, set()).update(spec.rounds)
    result = Plan(
        name=study.name + "-small" * request.small,
        title=study.title,
        seeds=seeds,
        tables=planned[: len(shown)],
        kept_rounds=kept,
        small=request.small,
        changes=[f"--data {each}" for each in resolver.substitutes] + _as_flags(changes),
        outdated=resolver.outdated,
    )
    if not any(result.wanted()):
        raise MuskoxError("No row meets all of the --only conditions. See the rows with --list.")
    return result


def _choose_seeds(study: Study, request: SweepRequest, lone: object) -> tuple[int, ...]:
    if lone is not None and request.seeds is not None:
        raise MuskoxError("--seeds and --set seed both name the seeds. Keep one.")
    if lone is not None:
        return (keys.build({"seed": lone}).seed,)
    if request.seeds is not None:
        return grids.parse_seeds(request.seeds)
    return study.seeds[:1] if request.small else study.seeds


def _refuse_merged_rows(table: Table, changes: Flat) -> None:
    for axis in table.axes:
        before = {repr(sorted(choice.settings.items())) for choice in axis.choices}
        after = {repr(sorted((choice.settings | changes).items())) for choice in axis.choices}
        varied = [key for key in changes if any(key in each.settings for each in axis.choices)]
        if len(after) < len(before) or set(varied) & set(axis.names):
            raise MuskoxError(
                f"--set {varied[0]} would undo the axis '{', '.join(axis.names)}' of {table.name}, "
                "and its rows would bear the wrong labels. Pick rows with --only instead."
            )


def _as_flags(changes: Flat) -> list[str]:
    """Results get passed around, so they name no folder of the machine."""
    return [
        f"--set {key}={last_part(str(value)) if key in grids.PATHS else value}"
        for key, value in changes.items()
    ]


class _Resolver:
    """Lays the row's settings, the small form, `--data` and `--set` over the preset, in turn."""

    def __init__(
        self, tables: list[Table], request: SweepRequest, changes: Flat, out: Path | None
    ) -> None:
        self._small, self._changes = request.small, changes
        self.options, self.taken = set[str](), set[str]()  # given, and known to some row's method
        self._scored_on = grids.normalise(changes).get("evaluation.on")
        self._snapshot, today = snapshot.load(out), snapshot.current()
        self._expand, self._surveys = cache(self._snapshot.expand), dict[str, Survey | None]()
        self._read_start = lru_cache(1)(warm_start.read)
        rows = [row for table in tables for row in table.rows()]
        self.outdated = sorted(
            last_part(name or "defaults")
            for name in {row.settings.get(PRESET) for row in rows}
            if self._snapshot.defaults | self._expand(name) != today.defaults | today.expand(name)
        )
        sources = {self._apply_preset(row.settings)["data.source"] for row in rows}
        labels = (sources - {recipes.NO_DATA}) | {label for row in rows for label in row.labels}
        if "data.source" in changes and len(sources) > 1:
            raise MuskoxError(
                "--set data.source would put the same data under every label. Use --data NAME=PATH."
            )
        self.substitutes = [selection.parse_substitute(text, labels) for text in request.data]
        plain = any(each.name is None for each in self.substitutes)
        self._replaced = selection.find_replaced(sources) if plain else set()

    def resolve(self, table: Table, row: Choice, seeds: tuple[int, ...]) -> tuple[RunSpec, ...]:
        own, data = self._apply_preset(row.settings), Flat()
        on_test = (self._scored_on or own["evaluation.on"]) == "test"
        for each in self.substitutes:
            data |= each.changes(row.labels, own["data.source"], self._replaced, on_test=on_test)
        flat = own | data
        if self._small:
            flat = {k: v for k, v in flat.items() if not k.startswith("model.options.")}
            flat |= small_study.shrink_settings(keys.build(own))
            flat["data.source"] = data.get("data.source", "sample")
        settings = recipes.load(None, flat := recipes.overlay(flat, self._changes))
        names.refuse_own(settings, "a sweep")
        with plugin_loader.permit(plugin_loader.list_plugins(settings)):
            if filling := self._fill_for_photos(settings, has_preset=PRESET in row.settings):
                chosen = {*self._expand(row.settings.get(PRESET)), *row.settings, *self._changes}
                chosen |= {"data.source", *(key for key in flat if flat[key] != own.get(key))}
                left = {k: v for k, v in filling.items() if k not in chosen or flat[k] == AUTO}
                settings = recipes.load(None, flat | left)
            # An option is for the rows whose methods have it, as objective.alpha is for FatCC's.
            options = set(filter(keys.is_option, flat))
            taken = {key for key in options if registry.has_option(settings, key)}
            self.options |= options
            self.taken |= taken
            if untaken := options - taken:
                own = keys.table(settings)
                settings = keys.build({k: v for k, v in own.items() if k not in untaken})
            spec = make_spec(settings, table.by_round)
        return tuple(replace(spec, training=spec.training | {"seed": seed}) for seed in seeds)

    def _apply_preset(self, row: Flat) -> Flat:
        """Its values were checked as they were read, and building `Settings` is slow."""
        own = {key: value for key, value in row.items() if key != PRESET}
        preset = self._snapshot.defaults | self._expand(row.get(PRESET))
        return recipes.anchor_paths(recipes.overlay(preset, own), Path())

    def _fill_for_photos(self, settings: Settings, *, has_preset: bool) -> Flat:
        """As a run of its own would. A row's rounds must be known before it trains."""
        if (key := settings.data.model_dump_json()) not in self._surveys:
            self._surveys[key] = _survey(settings)
        if not ((survey := self._surveys[key]) and photos.are_photos(settings, survey)):
            return {}
        start, methods = None, registry.build_methods(settings)
        with suppress(MuskoxError):  # its run will report that
            start = self._read_start(settings.model.start)
        preset = self._snapshot.for_photos
        part = photos.select(preset, settings, methods, start, has_preset=has_preset)
        is_private = settings.privacy.adds_noise and "training.optimizer" in part
        return part | private.FOR_BACKBONES if is_private else part


def _survey(settings: Settings) -> Survey | None:
    """None where the data cannot be read, which its runs will report."""
    if settings.data.source in conventions.CONVENTIONS:  # without a download
        return Survey(len(conventions.CONVENTIONS[settings.data.source].mean), (0, 0), True)
    with suppress(MuskoxError), events.shown(False), warnings.catch_warnings(action="ignore"):
        return open_source(settings.data.source, Request.from_settings(settings)).survey()
    return None
