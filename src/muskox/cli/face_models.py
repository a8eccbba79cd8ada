"""`muskox faces harden` and `muskox faces measure`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from muskox import extras
from muskox.cli.flags import Changes, Plugins
from muskox.errors import MuskoxError, printable

ModelName = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="dlib's folder, sface, an ONNX file or its folder, or a run folder."
    ),
]
_HARDEN = "harden"


def harden(
    model: ModelName,
    data: Annotated[
        str | None, typer.Option(metavar="CROPS", help="A folder from `muskox faces prepare`.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder.")] = None,
    federation: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="In place of --data: a coordinator's folder, whose sites train."
        ),
    ] = None,
    changes: Changes = None,
    _plugins: Plugins = None,
) -> None:
    """Fine-tune a face model to hold up under attack. It needs no names."""
    from muskox.config import recipes

    settings = recipes.parse_assignments(changes or [])
    recipes.load(_HARDEN, settings)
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
        start = hardening.prepare_start(model)
    if federation is not None:
        federation_commands.serve(
            _HARDEN, [*(changes or []), f"model.start={start}"], out=out, directory=federation
        )
        return
    run = simulation.train(_HARDEN, data=data, out=out, settings=settings | {"model.start": start})
    print(printable(f"Next: muskox export {shlex.quote(str(run.path))} --out door.onnx"))


def measure(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file, or its folder.")],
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
