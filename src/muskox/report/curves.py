"""The curves of one run, and of several laid over each other."""

from collections.abc import Sequence

from muskox.config.settings import NORMS
from muskox.config.values import show_radius
from muskox.report.charts import ROBUST, Chart, Line, draw_chart
from muskox.report.reported_run import ReportedRun
from muskox.store.trade_curves import TradeCurves

MOST_SITES = 12  # more lines than this cannot be told apart
_MOST_TERMS = 6
_SIZES = {"l2": "eps in L2", "patch": "the patch's share of each side", "l0": "changed pixels"}


def draw_learning(run: ReportedRun) -> list[Chart]:
    def line(label: str, key: str, number: int) -> Line:
        return Line(label, _by_round(run, key), number)

    def by_site(key: str) -> list[Line]:
        scored = [(each.round, each.by_site) for each in run.metrics if each.by_site]
        return [
            Line(site, [(r, getattr(at[site], key)) for r, at in scored if site in at], number)
            for number, site in enumerate(run.clients[:MOST_SITES])
        ]

    accuracies = [line("Clean", "clean", 0), line("5-step PGD", "pgd", 1)]
    charts = (
        draw_chart(f"Accuracy on {_name_parts([run])} images", accuracies),
        draw_chart("Training loss", [line("Mean over clients", "loss", 2)], "loss"),
        *(
            draw_chart(f"Logged: {term}", [line(term, term, 3)], "loss")
            for term in _list_logged([run])
        ),
        draw_chart("Clean accuracy by site", by_site("clean")),
        draw_chart("Under 5-step PGD, by site", by_site("pgd")),
    )
    return [each for each in charts if each]


def draw_by_eps(run: ReportedRun) -> Chart | None:
    return _draw_eps_chart([(run, "Accuracy", 0)], run.headline.norm if run.headline else None)


def draw_trade(curves: TradeCurves) -> Chart | None:
    if (shown := curves.shown) is None:
        return None
    points = list(dict.fromkeys(map(shown.point, range(len(shown.clean)))))
    line = Line("Clean accuracy", points, ringed=curves.point(curves.exported))
    return draw_chart("Clean against robust accuracy", [line], across=ROBUST)


def draw_together(runs: Sequence[ReportedRun]) -> list[Chart]:
    def lines(key: str) -> list[Line]:
        return [Line(_label(run), _by_round(run, key), style) for style, run in enumerate(runs)]

    on, styled = _name_parts(runs), [(run, _label(run), style) for style, run in enumerate(runs)]
    found = (
        draw_chart(f"Clean accuracy on {on} images", lines("clean")),
        draw_chart(f"Under 5-step PGD, on {on} images", lines("pgd")),
        draw_chart("Training loss", lines("loss"), "loss"),
        *(draw_chart(f"Logged: {term}", lines(term), "loss") for term in _list_logged(runs)),
        *(_draw_eps_chart(styled, norm) for norm in NORMS),
    )
    return [each for each in found if each]


def _label(run: ReportedRun) -> str:
    return run.name + " (collapsed)" * bool(run.headline and run.headline.is_collapsed)


def _by_round(run: ReportedRun, key: str) -> list[tuple[float, float]]:
    return [(n.round, value) for n in run.metrics if (value := dict(n).get(key)) is not None]


def _list_logged(runs: Sequence[ReportedRun]) -> list[str]:
    """The statistics that the objectives logged."""
    logged = {name for run in runs for line in run.metrics for name in line.model_extra or {}}
    return sorted(logged)[:_MOST_TERMS]


def _name_parts(runs: Sequence[ReportedRun]) -> str:
    parts = {line.on for run in runs for line in run.metrics if line.on}
    return " or ".join(sorted(parts))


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
    return draw_chart(title, lines, across="eps, in steps of 1/255" if in_levels else "eps")
