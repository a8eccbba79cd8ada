"""The `muskox` command."""

import os
import sys
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from muskox.cli import data as data_command
from muskox.cli import evaluate, export, faces, federation, leaderboard, sweep
from muskox.cli.flags import Changes, Plugins, RecipeName, argument, option
from muskox.cli.plain_app import PlainApp
from muskox.errors import MuskoxError, MuskoxWarning, printable

app = PlainApp(
    help="Train one image classifier across sites that cannot pool their images, so that it "
    "holds up under attack.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("muskox"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
def train(
    recipe: RecipeName = None,
    data: Annotated[
        str | None,
        option(
            "NAME_OR_PATH",
            "A folder of images, an .npz file, a CSV, or a name such as cifar10. "
            "The default is an embedded sample of Fashion-MNIST.",
        ),
    ] = None,
    out: Annotated[
        Path | None, option("DIR", "The run folder. The default is under runs/.")
    ] = None,
    changes: Changes = None,
    _plugins: Plugins = None,
) -> None:
    """Train a model and score it. The same command again resumes the run."""
    from muskox.config import recipes

    settings = recipes.parse_assignments(changes or [])
    recipes.load(recipe, settings)  # refuses a mistake before PyTorch takes its seconds to load

    from muskox.cli import terminal
    from muskox.store.records import Summary
    from muskox.training import simulation

    run = simulation.train(recipe, data=data, out=out, settings=settings)
    print(terminal.format_run(run.path, Summary.model_validate(run.summary)))


app.command()(data_command.data)
app.command()(evaluate.evaluate)


@app.command()
def report(
    runs: Annotated[list[Path], argument("DIR...", "Run folders, or folders of them.")],
    out: Annotated[Path, option("FILE", "The page to write.")] = Path("report.html"),
    images: Annotated[bool, typer.Option(help="Include the runs' example test images.")] = True,
) -> None:
    """Write one self-contained HTML page that compares runs."""
    from muskox.report import writer

    folders, target = writer.find_runs(runs), writer.check_target(out)
    writer.write_report(folders, target, images=images)
    print(target)


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(help="The preset to print.")] = None,
) -> None:
    """List the presets, or print one as commented TOML to start from."""
    from muskox.config import recipes

    if name is None:
        from tabulate import tabulate

        print(tabulate(recipes.presets().items(), tablefmt="plain"))
    else:
        preset = recipes.preset_name(name)
        print(recipes.to_toml(recipes.load(preset), recipes.presets()[preset]), end="")


for command in (sweep.sweep, leaderboard.leaderboard, export.export, export.predict, export.serve):
    app.command()(command)
app.add_typer(federation.app, name="federation")
app.add_typer(faces.app, name="faces")


def _show_warning(
    message: Warning | str, category: type[Warning], *_: object, **__: object
) -> None:
    label = "Warning" if category is MuskoxWarning else category.__name__
    print(f"{label}: {message}", file=sys.stderr)


def _refuse(message: str) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    # By default, PyTorch's idle threads spin for milliseconds. Beside any other busy process,
    # that makes scoring a small model many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    warnings.showwarning = _show_warning
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="muskox")
    except MuskoxError as error:
        _refuse(str(error))
    except Exception as error:
        if "torch" in sys.modules:
            from muskox import machine

            if machine.is_out_of_memory(error):
                _refuse("There is not enough memory. Use a smaller model or image_size.")
        raise
    except SystemExit as end:
        if end.code == 130:
            print("Interrupted. Run the same command again to carry on.", file=sys.stderr)
        raise
