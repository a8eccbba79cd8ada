"""`muskox export` and `muskox predict`."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from muskox import extras
from muskox.cli.flags import Plugins, Trade
from muskox.errors import MuskoxError, one_line, printable

ModelPath = Annotated[
    Path, typer.Argument(metavar="RUN_OR_ONNX", help="A run folder, or its exported file.")
]
Pictures = Annotated[
    list[Path], typer.Argument(metavar="IMAGE...", help="Pictures, or folders of them.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Option(metavar="MODEL.onnx", help="The file to write.")] = Path(
        "model.onnx"
    ),
    trade: Trade = "0",
    _plugins: Plugins = None,
) -> None:
    """Write a run's model as one ONNX file, checked against PyTorch."""
    out = out.expanduser()
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise MuskoxError(f"--out is {out}. Give a file whose name ends in .onnx.")
    extras.require("export")

    from muskox.serving import onnx_export

    difference = onnx_export.export(run, out, trade)
    print(
        printable(
            f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB). Its outputs match PyTorch's to "
            f"within {difference:.0e} of their size."
        )
    )


def predict(
    model: ModelPath,
    images: Pictures,
    abstain: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Give no answer below this probability, such as 80%."),
    ] = None,
    prevalence: Annotated[
        str | None,
        typer.Option(
            metavar="CLASS=SHARE,...",
            help="How common classes are among these pictures, such as tumour=2%, or equal. The "
            "default is as in training.",
        ),
    ] = None,
    trade: Trade = "0",
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Classify pictures with a run or its ONNX file."""
    from muskox.serving import predictions
    from muskox.serving.loader import open_model

    paths, opened = predictions.find_pictures(images, scans=True), open_model(model, trade=trade)
    results = predictions.predict(
        opened, paths, predictions.parse_options(opened, prevalence, abstain)
    )
    print_results(
        results, as_json, lambda result: [(_answer(result), f"{result['probability']:.1%}")]
    )


def _answer(result: dict[str, Any]) -> str:
    return str(result["class"] or f"(unsure: {result['top'][0]['class']})")


def print_results(
    results: Iterable[dict[str, Any]],
    as_json: bool,
    rows: Callable[[dict[str, Any]], list[tuple[str, ...]]],
) -> None:
    """Prints each picture's rows as they come, or one JSON list at the end."""
    from muskox import events

    kept, readable = [], False
    for result in results:
        if "error" in result:
            events.warn(f"Skipped {result['path']}: {result['error']}.")
        else:
            readable = True
        if as_json:
            kept.append(result)
        elif "error" not in result:
            for row in rows(result):
                print(format_row(result["path"], *row))
    if not readable:
        raise MuskoxError("No picture could be read. Give JPEG, PNG or other picture files.")
    if as_json:
        print(json.dumps(kept, indent=2))


def format_row(*cells: str) -> str:
    """Tab-separated. A tab or a line break in a name is spelt out, so it cannot forge a row."""
    return "\t".join(map(one_line, cells))
