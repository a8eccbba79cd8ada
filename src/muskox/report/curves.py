"""The curves of one run, and of several laid over each other."""

from collections.abc import Sequence

from muskox.config.settings import NORMS
from muskox.config.values import show_radius
from muskox.report.charts import Chart, Line, draw_chart
from muskox.report.reported_run import ReportedRun

MOST_SITES = 12  # more lines than this cannot be told apart
_MOST_TERMS = 6


def draw_learning(run: ReportedRun) -> list[Chart]:
    accuracies = [
        Line("Clean", _by_round(run, "clean")),
        Line("5-step PGD", _by_round(run, "pgd"), 1),
    ]
    found = (
        draw_chart(f"Accuracy on {_name_parts([run])} images", accuracies, "Round", "accuracy"),
        draw_chart(
            "Training loss", [Line("Mean over clients", _by_round(run, "loss"), 2)], "Round", "loss"
        ),
        *(
            draw_chart(f"Logged: {term}", [Line(term, _by_round(run, term), 3)], "Round", "loss")
            for term in _terms([run])
        ),
    )
    return [each for each in found if each]


def draw_by_site(run: ReportedRun) -> list[Chart]:
    def lines(key: str) -> list[Line]:
        scored = [(line.round, line.by_site) for line in run.metrics if line.by_site]
        return [
            Line(
                site,
                [(r, getattr(sites[site], key)) for r, sites in scored if site in sites],
                style,
            )
            for style, site in enumerate(run.clients[:MOST_SITES])
        ]

    found = (
        draw_chart("Clean accuracy by site", lines("clean"), "Round", "accuracy"),
        draw_chart("Under 5-step PGD, by site", lines("pgd"), "Round", "accuracy"),
    )
    return [each for each in found if each]


def draw_by_eps(run: ReportedRun) -> Chart | None:
    return _draw_eps_chart([(run, "Accuracy", 0)], run.headline.norm if run.headline else None)


def draw_together(runs: Sequence[ReportedRun]) -> list[Chart]:
    def lines(key: str) -> list[Line]:
        return [Line(_label(run), _by_round(run, key), style) for style, run in enumerate(runs)]

    on, styled = _name_parts(runs), [(run, _label(run), style) for style, run in enumerate(runs)]
    found = (
        draw_chart(f"Clean accuracy on {on} images", lines("clean"), "Round", "accuracy"),
        draw_chart(f"Under 5-step PGD, on {on} images", lines("pgd"), "Round", "accuracy"),
        draw_chart("Training loss", lines("loss"), "Round", "loss"),
        *(draw_chart(f"Logged: {term}", lines(term), "Round", "loss") for term in _terms(runs)),
        *(_draw_eps_chart(styled, norm) for norm in NORMS),
    )
    return [each for each in found if each]


def _label(run: ReportedRun) -> str:
    return run.name + " (collapsed)" * bool(run.headline and run.headline.is_collapsed)


def _by_round(run: ReportedRun, key: str) -> list[tuple[float, float]]:
    return [(n.round, value) for n in run.metrics if (value := dict(n).get(key)) is not None]


def _terms(runs: Sequence[ReportedRun]) -> list[str]:
    """The statistics that the objectives logged."""
    logged = {name for run in runs for line in run.metrics for name in line.model_extra or {}}
    return sorted(logged)[:_MOST_TERMS]


def _name_parts(runs: Sequence[ReportedRun]) -> str:
    parts = {line.on for run in runs for line in run.metrics if line.on}
    return " or ".join(sorted(parts))


_SIZES = {"l2": "eps in L2", "patch": "the patch's share of each side", "l0": "changed pixels"}


def _draw_eps_chart(runs: Sequence[tuple[ReportedRun, str, int]], norm: str | None) -> Chart | None:
    found = [
        (e, label, style) for run, label, style in runs if (e := run.headline) and e.norm == norm
    ]
    in_levels = all(show_radius(evaluation.eps or 0).endswith("/255") for evaluation, *_ in found)
    scale = 255 if in_levels else 1
    lines = [
        Line(
            label,
            sorted((row.eps * scale, row.accuracy) for row in e.by_eps),
            style,
            ringed=((e.eps or 0) * scale, e.robust or 0),
        )
        for e, label, style in found
    ]
    title = f"Accuracy against {_SIZES.get(norm or '', 'eps')}"
    return draw_chart(title, lines, "eps, in steps of 1/255" if in_levels else "eps", "accuracy")
