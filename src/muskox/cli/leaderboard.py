"""The `muskox leaderboard` command."""

from pathlib import Path
from typing import Annotated

from muskox.cli.flags import option, switch
from muskox.cli.sweep import MOST_JOBS
from muskox.errors import MuskoxError, counted, printable


def leaderboard(
    out: Annotated[
        Path | None, option("DIR", "A sweep's folder, for your rows and the picture.")
    ] = None,
    name: Annotated[
        str | None, option("NAME", "Tune and train one row of your own.", name="--add")
    ] = None,
    changes: Annotated[
        list[str] | None, option("KEY=VALUE", "What makes that row's method.", name="--set")
    ] = None,
    again: Annotated[
        bool, switch("--again", "Tune and train every built-in row on this machine.")
    ] = False,
    jobs: Annotated[int | None, option("N", "Runs at once.", min=1, max=MOST_JOBS)] = None,
    data: Annotated[
        Path | None, option("PATH", "TrashNet's folder, for the task of photos.")
    ] = None,
) -> None:
    """Show every method on equal terms, or add your own without training the others."""
    from muskox.config import recipes

    settings = recipes.parse_assignments(changes or [])
    if settings and name is None:
        raise MuskoxError("--set describes a row of your own. Name it with --add NAME.")
    if out is None and (again or name is not None):
        raise MuskoxError("Training needs a folder. Give one with --out DIR.")
    if data is not None and not again and name is None:
        raise MuskoxError("--data is for training. Add --add NAME or --again.")

    from muskox.sweep.leaderboard import boards, entries, ranking

    shipped = entries.load(entries.SHIPPED)
    if out is None:
        print(printable(ranking.to_markdown(boards.select(shipped, [])[0])))
        return

    from muskox import events
    from muskox.sweep.folder import SweepFolder
    from muskox.sweep.leaderboard import measurement, terms

    methods = [*terms.built_in_methods()] * again
    methods += [] if name is None else [terms.define_method(name, settings)]
    tasks, folder = terms.list_tasks(data), SweepFolder(out)
    begun = [measurement.begin(each, entries.load(folder.path / entries.FILE)) for each in methods]
    with events.shown(True):
        if begun and data is None:
            events.note(f"The task of photos is left out. {terms.GET_TRASHNET}")
        measured, failures = measurement.measure(begun, tasks, out, jobs) if begun else ([], [])
    folder.create()
    mine, today = entries.record(folder.path, measured), terms.hash_terms()
    known = {today, *(each.terms for each in shipped)}
    if unknown := sum(each.terms not in known for each in mine):
        events.warn(f"Left out {counted(unknown, 'row')} measured on other terms.")
    shown = boards.select(shipped, mine, today)
    print(printable("\n".join(map(ranking.to_markdown, shown))))
    ranking.write(shown, results := folder.results("leaderboard"))
    print(printable(f"Results: {results}"))
    if failures:
        raise MuskoxError(" ".join(failures))
