"""`muskox faces harden`, `train` and `measure`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from muskox import extras
from muskox.cli.flags import Changes, Plugins, argument, option
from muskox.errors import MuskoxError, printable

if TYPE_CHECKING:
    from muskox.training.result import Run

ModelName = Annotated[
    Path, argument("MODEL", "dlib's folder, sface, an ONNX file or its folder, or a run folder.")
]
Crops = Annotated[
    str | None, option("CROPS", "A folder from `muskox faces prepare`.", name="--data")
]
Out = Annotated[Path | None, option("DIR", "The run folder.")]
Federation = Annotated[
    Path | None, option("DIR", "In place of --data: a coordinator's folder, whose sites train.")
]


def harden(
    model: ModelName,
    data: Crops = None,
    out: Out = None,
    federation: Federation = None,
    changes: Changes = None,
    _plugins: Plugins = None,
) -> None:
    """Fine-tune a face model to hold up under attack. It needs no names."""
    if run := _fine_tune("harden", model, data, out, federation, changes or []):
        print(printable(f"Next: muskox export {shlex.quote(str(run.path))} --out door.onnx"))


def train(
    model: ModelName,
    data: Crops = None,
    out: Out = None,
    federation: Federation = None,
    changes: Changes = None,
    _plugins: Plugins = None,
) -> None:
    """Train a face model into a robust classifier of the people in the crops."""
    if run := _fine_tune("face-classifier", model, data, out, federation, changes or []):
        from muskox.cli import terminal
        from muskox.store.records import Summary

        print(terminal.format_run(run.path, Summary.model_validate(run.summary)))


def _fine_tune(
    preset: str,
    model: Path,
    data: str | None,
    out: Path | None,
    federation: Path | None,
    changes: list[str],
) -> "Run | None":
    """A coordinator prints its own result."""
    from muskox.config import recipes

    settings = recipes.parse_assignments(changes)
    classifies, asked = preset != "harden", recipes.load(preset, settings)
    if asked.model.start != recipes.load(preset, {}).model.start:
        raise MuskoxError("MODEL gives the first weights, so leave model.start out.")
    if classifies and not asked.data.labelled:
        raise MuskoxError("A classifier needs names. To train without them, use `faces harden`.")
    if (data is None) == (federation is None):
        raise MuskoxError("Give --data with a folder of crops, or else --federation.")
    extras.require("faces")
    extras.require("onnx")

    from muskox import events
    from muskox.cli import federation as federation_commands
    from muskox.faces import crop_folder, hardening
    from muskox.training import simulation

    with events.shown(True):
        if data is not None:
            crop_folder.require_crops(Path(data).expanduser())
        start = hardening.prepare_start(model, classifies=classifies)
    if federation is not None:
        changes = [*changes, f"model.start={start}"]
        federation_commands.serve(preset, changes, out=out, directory=federation)
        return None
    return simulation.train(preset, data=data, out=out, settings=settings | {"model.start": start})


def measure(
    model: Annotated[Path, argument("MODEL", "An ONNX file, or its folder.")],
    people: Annotated[
        Path, typer.Argument(help="People whom it never trained on, a subfolder for each.")
    ],
) -> None:
    """Measure how near strangers come under a model, and write that in its card."""
    extras.require("faces")

    from muskox import events
    from muskox.faces import measurement

    with events.shown(True):
        card, count = measurement.measure(model, people)
    print(printable(f"Wrote the scores of {count:,} people in {card}. Keep it beside the model."))
