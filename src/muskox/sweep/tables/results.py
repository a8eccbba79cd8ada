"""Gathering the stored scores into tables of means and deviations over seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from muskox.store.evaluations import Evaluation
from muskox.sweep.folder import Scores, SharedRun, SweepFolder
from muskox.sweep.spec import measures
from muskox.sweep.spec.plans import Plan, Row
from muskox.sweep.spec.run_specs import RunSpec
from muskox.sweep.spec.study import Gap, Labels, Table


@dataclass(frozen=True)
class Estimate:
    """In percent. One seed has no deviation."""

    mean: float
    deviation: float | None

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "Estimate | None":
        if not values:
            return None
        return cls(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)


@dataclass(frozen=True)
class SeedResult:
    """One row with one seed."""

    spec: RunSpec
    run: SharedRun
    stored: Scores

    @cached_property
    def scores(self) -> dict[int, Evaluation]:
        """By round. Empty until every round that can be scored has been."""
        found = self.stored.rounds
        rounds = [round_ for round_ in self.spec.rounds if round_ not in self.stored.lost]
        if not rounds or any(round_ not in found for round_ in rounds):
            return {}
        return {round_: found[round_] for round_ in rounds}

    @cached_property
    def figures(self) -> dict[int, dict[str, float]]:
        return {round_: measures.extract(each) for round_, each in self.scores.items()}

    @property
    def final(self) -> Evaluation:
        return self.scores[self.spec.rounds[-1]]

    @property
    def failure(self) -> str | None:
        return None if self.scores else self.stored.failure


@dataclass(frozen=True)
class RowResult:
    """One row, over its seeds."""

    table: Table
    labels: Labels
    outcomes: list[SeedResult]
    selected: bool  # by --only

    @cached_property
    def done(self) -> list[SeedResult]:
        return [outcome for outcome in self.outcomes if outcome.scores]

    @property
    def failed(self) -> list[SeedResult]:
        return [outcome for outcome in self.outcomes if outcome.failure]

    @property
    def published(self) -> dict[str, float]:
        return self.table.published.get(self.labels, {})

    @property
    def warnings(self) -> list[str]:
        return sorted({code for outcome in self.done for code in outcome.final.codes})

    def by_seed(self, measure: str) -> dict[int, float]:
        """The mean of the scored rounds, or the last round where those make a curve."""
        found = {}
        for outcome in self.done:
            scored = [*outcome.figures.values()][-1 if self.table.by_round else 0 :]
            if values := [each[measure] for each in scored if measure in each]:
                found[outcome.spec.seed] = statistics.fmean(values)
        return found

    def estimate(self, measure: str) -> Estimate | None:
        return Estimate.from_values(list(self.by_seed(measure).values()))

    def curve(self, measure: str) -> list[tuple[float, Estimate]]:
        values: dict[int, list[float]] = {}
        for outcome in self.done:
            for round_, figures in outcome.figures.items():
                if measure in figures:
                    values.setdefault(round_, []).append(figures[measure])
        return [(r, figure) for r in sorted(values) if (figure := Estimate.from_values(values[r]))]


@dataclass(frozen=True)
class TableResult:
    table: Table
    rows: list[RowResult]

    @cached_property
    def done(self) -> list[SeedResult]:
        return [outcome for row in self.rows for outcome in row.done]

    @cached_property
    def measures(self) -> tuple[str, ...]:
        """Those that the table names, or else those that its runs measured."""
        found = {name for outcome in self.done for name in measures.extract(outcome.final)}
        own = self.table.measures or (found - {measures.MEAN}) or {measures.CLEAN, measures.ROBUST}
        return measures.sort_names([*own, *(name for each in self.rows for name in each.published)])

    @property
    def gaps(self) -> list[tuple[Gap, RowResult, RowResult]]:
        rows = {row.labels: row for row in self.rows}
        present = (gap for gap in self.table.gaps if gap.row in rows and gap.over in rows)
        return [(gap, rows[gap.row], rows[gap.over]) for gap in present]


def gather(plan: Plan, folder: SweepFolder) -> list[TableResult]:
    """Everything that the folder holds counts, whichever command made it."""

    def read(table: Table, row: Row) -> RowResult:
        runs = ((spec, folder.find_run(spec)) for spec in row.specs)
        outcomes = [SeedResult(spec, run, run.read_scores(spec)) for spec, run in runs]
        return RowResult(table, row.labels, outcomes, row.selected)

    return [TableResult(table, [read(table, row) for row in rows]) for table, rows in plan.tables]
