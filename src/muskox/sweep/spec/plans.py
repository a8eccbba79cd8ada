"""From a study and the command's options to the runs that each row needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from muskox import plugin_loader
from muskox.config import keys, names, recipes
from muskox.config.keys import Flat
from muskox.errors import MuskoxError
from muskox.files import last_part
from muskox.methods import registry
from muskox.sweep.spec import grids, needs, selection, small
from muskox.sweep.spec.needs import Need
from muskox.sweep.spec.study import MAX_RUNS, PRESET, Labels, Study, Table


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
    needs: tuple[Need, ...]  # one for each seed
    selected: bool

    @property
    def source(self) -> str:
        return str(self.needs[0].training["data.source"])


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    title: str
    seeds: tuple[int, ...]
    tables: list[tuple[Table, list[Row]]]
    kept: dict[str, set[int]]  # by run, the rounds that some table of the file scores
    small: bool
    changes: list[str]  # as the results state them

    def wanted(self) -> Iterator[tuple[Table, Row, Need]]:
        """Seed by seed, so that a sweep that is stopped early has figures in every row."""
        for position in range(len(self.seeds)):
            for table, rows in self.tables:
                yield from ((table, row, row.needs[position]) for row in rows if row.selected)


def plan(study: Study, options: SweepRequest) -> Plan:
    changes = dict(options.changes)
    seeds = _seeds(study, options, changes.pop("seed", None))
    tidy = grids.normalised(changes)
    if (count := sum(table.size for table in study.tables) * len(seeds)) > MAX_RUNS:
        raise MuskoxError(
            f"These are {count:,} runs, and one sweep holds at most {MAX_RUNS:,}. Use fewer seeds, "
            "or split the grid into several files with the same --out."
        )
    for table in study.tables:
        _refuse_merged_rows(table, tidy)
    tables = [small.table(t) if options.small else t for t in (*study.tables, *study.others)]
    shown = tables[: len(study.tables)]
    keeps, resolver = selection.row_filter(options.only, shown), _Resolver(shown, options, changes)
    planned = [
        (t, [Row(r.labels, resolver.needs(t, r.labels, r.settings, seeds), keeps(t, r.labels))
             for r in t.rows()])
        for t in tables
    ]  # fmt: skip
    if unknown := [key for key, is_taken in resolver.takers.items() if not is_taken]:
        raise MuskoxError(f"No row's method has the option {unknown[0]}. Check its spelling.")
    kept: dict[str, set[int]] = {}
    for need in (need for _, rows in planned for row in rows for need in row.needs):
        kept.setdefault(need.run_key, set()).update(need.rounds)
    result = Plan(
        name=study.name + "-small" * options.small,
        title=study.title,
        seeds=seeds,
        tables=planned[: len(shown)],
        kept=kept,
        small=options.small,
        changes=[f"--data {each}" for each in resolver.substitutes] + _as_flags(changes),
    )
    if not any(result.wanted()):
        raise MuskoxError("No row meets all of the --only conditions. See the rows with --list.")
    return result


def _seeds(study: Study, options: SweepRequest, lone: object) -> tuple[int, ...]:
    if lone is not None and options.seeds is not None:
        raise MuskoxError("--seeds and --set seed both name the seeds. Keep one.")
    if lone is not None:
        return (keys.build({"seed": lone}).seed,)
    if options.seeds is not None:
        return grids.seeds(options.seeds)
    return study.seeds[:1] if options.small else study.seeds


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


def _preset(name: str | None) -> Flat:
    return keys.table(recipes.load(name))


class _Resolver:
    """Lays the row's settings, the small form, `--data` and `--set` over the preset, in turn."""

    def __init__(self, tables: list[Table], options: SweepRequest, changes: Flat) -> None:
        self._small, self._changes = options.small, changes
        self.takers: dict[str, bool] = {}  # whether any row's method has each option
        self._scored_on = grids.normalised(
            {k: v for k, v in changes.items() if k == "evaluation.on"}
        )
        self._preset = cache(_preset)
        rows = [row for table in tables for row in table.rows()]
        sources = {self._full(row.settings)["data.source"] for row in rows}
        labels = (sources - {recipes.NO_DATA}) | {label for row in rows for label in row.labels}
        if "data.source" in changes and len(sources) > 1:
            raise MuskoxError(
                "--set data.source would put the same data under every label. Use --data NAME=PATH."
            )
        self.substitutes = [selection.substitute(text, labels) for text in options.data]
        plain = any(each.name is None for each in self.substitutes)
        self._replaced = selection.replaced_by_plain_data(sources) if plain else set()

    def needs(
        self, table: Table, labels: Labels, own: Flat, seeds: tuple[int, ...]
    ) -> tuple[Need, ...]:
        full = self._full(own)
        asked = full | self._scored_on
        data: Flat = {}
        for each in self.substitutes:
            data |= each.changes(labels, asked, self._replaced)
        flat = full | data
        if self._small:
            flat = small.settings(flat) | {"data.source": data.get("data.source", "sample")}
        settings = recipes.load(None, recipes.overlaid(flat, self._changes))
        names.refuse_own(settings, "a sweep")
        with plugin_loader.permitting(plugin_loader.named_in(settings)):
            # An option is for the rows whose methods have it, as objective.alpha is for FatCC's.
            untaken = set(registry.untaken(settings))
            for key in filter(keys.is_option, flat := keys.table(settings)):
                self.takers[key] = self.takers.get(key, False) or key not in untaken
            need = needs.need({k: v for k, v in flat.items() if k not in untaken}, table.by_round)
        return tuple(replace(need, training=need.training | {"seed": seed}) for seed in seeds)

    def _full(self, own: Flat) -> Flat:
        settings = {key: value for key, value in own.items() if key != PRESET}
        preset = self._preset(own.get(PRESET))
        return keys.table(recipes.load(None, recipes.overlaid(preset, settings)))
