"""Which runs may be ranked against each other."""

import statistics
from collections.abc import Hashable, Sequence
from operator import itemgetter

from muskox.config import keys
from muskox.documents import digest
from muskox.files import last_part
from muskox.methods import registry
from muskox.report import headline
from muskox.report.reported_run import ReportedRun
from muskox.store.evaluations import Evaluation


def group_and_rank(runs: Sequence[ReportedRun]) -> list[list[ReportedRun]]:
    """Runs that were measured alike, best first. A collapsed model comes last in its group."""
    found: dict[Hashable, list[tuple[tuple[bool, float], ReportedRun]]] = {}
    for run, e in _list_measured(runs):
        rank = e.is_collapsed, -(e.robust or 0)
        found.setdefault(tuple(_list_terms(run, e).values()), []).append((rank, run))
    return [[run for _, run in sorted(group, key=itemgetter(0))] for group in found.values()]


def average_seeds(runs: Sequence[ReportedRun]) -> list[tuple[list[ReportedRun], str, str]]:
    """Runs that differ in their seed alone, with their robust and their clean accuracy."""
    alike: dict[str, dict[int, tuple[ReportedRun, Evaluation]]] = {}
    for run, e in _list_measured(runs):
        # The number of test images and the surrogate go with the seed.
        attacks = headline.name_attacks(e) if e.suite == "custom" else None
        terms = run.record.data.fingerprint, e.on, e.augment, e.eps, e.norm, e.suite, attacks
        settings = registry.drop_defaults(keys.select_binding(keys.table(run.settings)))
        settings |= {"seed": None, "threads": None}
        key = digest([settings, run.record.own, run.record.code, repr(terms)])
        alike.setdefault(key, {})[run.settings.seed] = run, e
    return [
        (
            [run for run, _ in seeds.values()],
            _format_spread([e.robust or 0 for _, e in seeds.values()]),
            _format_spread([e.sample_clean for _, e in seeds.values()]),
        )
        for seeds in alike.values()
        if len(seeds) > 1
    ]


def _format_spread(shares: list[float]) -> str:
    return f"{statistics.fmean(shares):.1%} ± {100 * statistics.stdev(shares):.1f}"


def list_unranked(runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    return [run for run in runs if not _list_measured([run])]


def list_differences(runs: Sequence[ReportedRun]) -> list[str]:
    """The terms on which the measured runs disagree."""
    terms = [_list_terms(*each) for each in _list_measured(runs)]
    return [name for name in (terms[0] if terms else ()) if len({t[name] for t in terms}) > 1]


def _list_measured(runs: Sequence[ReportedRun]) -> list[tuple[ReportedRun, Evaluation]]:
    return [(run, e) for run in runs if run.finished and (e := run.headline) and e.samples]


def _list_terms(run: ReportedRun, evaluation: Evaluation) -> dict[str, Hashable]:
    chosen = headline.name_attacks(evaluation) if evaluation.suite == "custom" else None
    return {
        "data": (run.record.data.fingerprint, headline.identify_images(evaluation)),
        "eps": evaluation.eps,
        "norm": evaluation.norm,
        "suite": (evaluation.suite, chosen, last_part(evaluation.surrogate or "")),
    }
