"""Which runs may be ranked against each other."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from muskox.config import keys
from muskox.documents import digest
from muskox.files import last_part
from muskox.methods import registry
from muskox.report import headline
from muskox.report.reported_run import ReportedRun
from muskox.store.evaluations import Evaluation


def group_and_rank(runs: Sequence[ReportedRun]) -> list[list[ReportedRun]]:
    """Runs that were measured alike, best first. A collapsed model comes last in its group."""
    found: dict[Hashable, list[ReportedRun]] = {}
    for run in runs:
        if (evaluation := _measured(run)) is not None:
            found.setdefault(tuple(_terms(run, evaluation).values()), []).append(run)
    return [sorted(group, key=_rank) for group in found.values()]


@dataclass(frozen=True)
class OverSeeds:
    runs: list[ReportedRun]
    robust: str
    clean: str


def average_seeds(runs: Sequence[ReportedRun]) -> list[OverSeeds]:
    """Runs that differ in their seed alone, with their mean and sample deviation."""
    alike: dict[str, dict[int, tuple[ReportedRun, Evaluation]]] = {}
    for run in runs:
        if evaluation := _measured(run):
            record, e = run.record, evaluation
            # The number of test images and the surrogate go with the seed.
            attacks = headline.name_attacks(e) if e.suite == "custom" else None
            terms = record.data.fingerprint, e.on, e.augment, e.eps, e.norm, e.suite, attacks
            settings = registry.unusual(keys.binding(keys.table(record.settings)))
            settings |= {"seed": None, "threads": None}
            key = digest([settings, record.own, record.code, repr(terms)])
            alike.setdefault(key, {})[record.settings.seed] = run, evaluation
    return [
        OverSeeds(
            [run for run, _ in each.values()],
            _format_spread([evaluation.robust or 0 for _, evaluation in each.values()]),
            _format_spread([evaluation.clean for _, evaluation in each.values()]),
        )
        for each in alike.values()
        if len(each) > 1
    ]


def _format_spread(shares: list[float]) -> str:
    return f"{statistics.fmean(shares):.1%} ± {100 * statistics.stdev(shares):.1f}"


def list_unranked(runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    return [run for run in runs if _measured(run) is None]


def list_differences(runs: Sequence[ReportedRun]) -> list[str]:
    """The terms on which the measured runs disagree."""
    terms = [_terms(run, evaluation) for run in runs if (evaluation := _measured(run))]
    return [name for name in (terms[0] if terms else ()) if len({t[name] for t in terms}) > 1]


def _measured(run: ReportedRun) -> Evaluation | None:
    measured = run.finished and run.headline and run.headline.robust is not None
    return run.headline if measured else None


def _terms(run: ReportedRun, evaluation: Evaluation) -> dict[str, Hashable]:
    chosen = headline.name_attacks(evaluation) if evaluation.suite == "custom" else None
    return {
        "data": (run.record.data.fingerprint, headline.identify_images(evaluation)),
        "eps": evaluation.eps,
        "norm": evaluation.norm,
        "suite": (evaluation.suite, chosen, last_part(evaluation.surrogate or "")),
    }


def _rank(run: ReportedRun) -> tuple[bool, float]:
    assert run.headline is not None
    return run.headline.is_collapsed, -(run.headline.robust or 0)
