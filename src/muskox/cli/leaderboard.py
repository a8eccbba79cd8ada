"""The `muskox leaderboard` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from muskox.cli.sweep import MOST_JOBS
from muskox.errors import MuskoxError, counted, printable

if TYPE_CHECKING:
    from muskox.sweep.leaderboard.entries import Entry


def leaderboard(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A sweep's folder, for your rows and the picture."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--add", metavar="NAME", help="Tune and train one row of your own."),
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="What makes that row's method."),
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Tune and train every built-in row on this machine.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MOST_JOBS, help="Runs at once.")
    ] = None,
) -> None:
    """Show every method on equal terms, or add your own without training the others."""
    from muskox.config import recipes

    settings = recipes.parse_assignments(changes or [])
    if settings and name is None:
        raise MuskoxError("--set describes a row of your own. Name it with --add NAME.")
    if out is None and (again or name is not None):
        raise MuskoxError("Training needs a folder. Give one with --out DIR.")

    from muskox.sweep.leaderboard import entries, ranking

    mine, results, failures = (
        ([], None, []) if out is None else _update_folder(out, name, settings, again, jobs)
    )
    ranked = ranking.rank(entries.Entries.read(entries.SHIPPED).merge(mine).entries)
    print(printable(ranking.to_markdown(ranked)))
    if results is not None:
        ranking.write(ranked, results)
        print(printable(f"Results: {results}"))
    if failures:
        raise MuskoxError(" ".join(failures))


def _update_folder(
    out: Path, name: str | None, settings: dict[str, Any], again: bool, jobs: int | None
) -> tuple[list["Entry"], Path, list[str]]:
    """After any training: the folder's rows, its results' place, and any failures."""
    from muskox import events
    from muskox.sweep.folder import SweepFolder
    from muskox.sweep.leaderboard import entries, measurement

    methods = [*measurement.built_in_methods()] * again
    methods += [] if name is None else [measurement.define_method(name, settings)]
    folder = SweepFolder(out)
    with events.shown(True):
        measured, failures = measurement.measure(methods, out, jobs) if methods else ([], [])
    folder.create()
    stored = entries.record(folder.path, measured)
    mine = [each for each in stored if each.terms == measurement.hash_terms()]
    if old := len(stored) - len(mine):
        events.warn(f"Left out {counted(old, 'row')} measured on other terms.")
    return mine, folder.results("leaderboard"), failures
