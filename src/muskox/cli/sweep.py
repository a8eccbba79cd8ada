"""The `muskox sweep` command."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from muskox.cli.flags import argument, option, switch
from muskox.errors import MuskoxError, printable

MOST_JOBS = 1000


def sweep(
    study: Annotated[
        str | None, argument("STUDY | FILE.toml", "Such as fatcc, flats or fatcc-table4.")
    ] = None,
    out: Annotated[
        Path | None, option("DIR", "The sweep's folder. Sweeps in one folder share runs.")
    ] = None,
    changes: Annotated[
        list[str] | None, option("KEY=VALUE", "Change a setting in every run.", name="--set")
    ] = None,
    only: Annotated[
        list[str] | None, option("AXIS=VALUE,...", "Run only these rows, as in data=mnist.")
    ] = None,
    seeds: Annotated[str | None, option("N", "A count, or the seeds, as 10-12 or 0,5,7.")] = None,
    data: Annotated[
        list[str] | None,
        option(
            "[NAME=]PATH",
            "The images. With a name, as in cifar10=FILE.npz, all of the file takes the "
            "place of the study's share of that data set.",
        ),
    ] = None,
    small: Annotated[
        bool, switch("--small", "Run the scaled-down form, on the embedded sample.")
    ] = False,
    jobs: Annotated[
        int | None,
        option(
            "N",
            "Runs at once. The default is one for each GPU, or else each core. 0 only "
            "writes the results so far.",
            min=0,
            max=MOST_JOBS,
        ),
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        option("KEY=VALUE", "Run on Slurm with this sbatch option. Give time.", name="--slurm"),
    ] = None,
    listed: Annotated[
        bool, switch("--list", "List the runs and start none. Alone, list the studies.")
    ] = False,
) -> None:
    """Run a grid of settings and seeds, or a paper's study. The same command again resumes it."""
    from muskox.config import recipes

    # A misspelt key is refused before more is loaded.
    settings = recipes.parse_assignments(changes or [])

    from muskox.sweep.spec import study_file

    if study is None and not listed:
        raise MuskoxError("Name a study or a .toml file. muskox sweep --list shows the studies.")
    if study is None:
        for name, title in study_file.list_studies().items():
            print(f"{name:<20}{title}")
        return
    loaded = study_file.load(study)  # and a mistake in the file before PyTorch is

    from muskox import events
    from muskox.sweep import runner
    from muskox.sweep.execute import slurm
    from muskox.sweep.spec import plans

    request = plans.SweepRequest(
        changes=settings, data=data or [], only=only or [], seeds=seeds, small=small
    )
    cluster = slurm.parse_options(sbatch) if sbatch else None
    plan = plans.plan(loaded, request, out)
    if listed:
        print(printable("\n".join(runner.list_runs(plan, out))))
        return
    if out is None:
        raise MuskoxError("Give the sweep a folder with --out DIR, or see its runs with --list.")
    if cluster:
        slurm.check()
    else:  # so that `timeout` or a scheduler leaves the results so far, as Ctrl-C does
        signal.signal(signal.SIGTERM, _interrupt_once)
    with events.shown(True):
        result = runner.run(plan, out, jobs, cluster)
    print(printable(f"{result.tables}\nResults: {result.page}"))
    for job in result.failed:
        print(printable(job.describe_failure()), file=sys.stderr)
    if result.failed:
        print("The same command again tries the failed runs once more.", file=sys.stderr)
        raise typer.Exit(1)


def _interrupt_once(number: int, _frame: object) -> None:
    """`timeout` signals the process and then its group, which would cut the writing short."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
