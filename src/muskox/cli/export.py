"""`muskox export`, `muskox predict` and `muskox serve`."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from muskox import extras
from muskox.cli.flags import ApiKey, AsJson, Host, Plugins, Port, Trade, argument, option, switch
from muskox.errors import MuskoxError, one_line, printable

ModelPath = Annotated[Path, argument("RUN_OR_ONNX", "A run folder, or its exported file.")]
Pictures = Annotated[list[Path], argument("IMAGE...", "Pictures, or folders of them.")]
AlwaysAnswer = Annotated[
    bool, switch("--always-answer", "Give a class even to a picture unlike all of them.")
]
Abstain = Annotated[
    str | None, option("SHARE", "Give no answer below this probability, such as 80%.")
]
Prevalence = Annotated[
    str | None,
    option(
        "CLASS=SHARE,...",
        "How common classes are among these pictures, such as tumour=2%, or training. By "
        "default they are weighed alike.",
    ),
]


def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, option("MODEL.onnx", "The file to write.")] = Path("model.onnx"),
    trade: Trade = "0",
    always_answer: AlwaysAnswer = False,
    int8: Annotated[bool, switch("--int8", "Write a smaller file, and score it.")] = False,
    data: Annotated[
        str | None, option("NAME_OR_PATH", "With --int8: images to score, if not the run's.")
    ] = None,
    _plugins: Plugins = None,
) -> None:
    """Write a run's whole model as one ONNX file, checked against PyTorch, and its model card."""
    out = out.expanduser()
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise MuskoxError(f"--out is {out}. Give a file whose name ends in .onnx.")
    if data and not int8:
        raise MuskoxError("--data gives the images that an int8 file is scored on. Add --int8.")
    extras.require("export")

    from muskox import events
    from muskox.serving import onnx_export

    with events.shown(True):
        done = onnx_export.export(
            run, out, trade, always_answer=always_answer, int8=int8, data=data
        )
    said = f"Its outputs match PyTorch's to within {done.difference:.0e} of their size."
    if figures := done.int8_figures:
        attacked = "" if figures.robust is None else f", and {figures.robust:.1%} under attack"
        said = f"It gets {figures.clean:.1%} right{attacked}."
    print(printable(f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB) and {done.card}. {said}"))


def predict(
    model: ModelPath,
    images: Pictures,
    abstain: Abstain = None,
    prevalence: Prevalence = None,
    trade: Trade = "0",
    always_answer: AlwaysAnswer = False,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Classify pictures with a run or its ONNX file."""
    from muskox.serving import predictions
    from muskox.serving.predictor import open_model

    paths = predictions.find_pictures(images, scans=True)
    opened = open_model(model, trade=trade, always_answer=always_answer)
    options = predictions.parse_options(opened, prevalence, abstain)
    print_results(predictions.predict(opened, paths, options), as_json, _class_rows)


def serve(
    model: ModelPath,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKey = None,
    abstain: Abstain = None,
    prevalence: Prevalence = None,
    trade: Trade = "0",
    always_answer: AlwaysAnswer = False,
    _plugins: Plugins = None,
) -> None:
    """Classify pictures over HTTP, with a page to try one."""
    from muskox import memory
    from muskox.serving.http import sockets

    extras.require("serve")
    with sockets.listen(host, port, has_key=api_key is not None) as listener:
        memory.reuse_blocks()

        from muskox import cpu
        from muskox.serving import predictions, service
        from muskox.serving.http import server
        from muskox.serving.predictor import open_model

        threads = cpu.cores() - service.WORKERS + 1
        opened = open_model(model, threads, trade, always_answer=always_answer)
        options = predictions.parse_options(opened, prevalence, abstain)
        built = service.build(opened, options, api_key)
        aside = "" if opened.checks_unknown else ". It gives a class to any picture"
        print(printable(f"Serving {model} on {sockets.url(listener)}{aside}"), flush=True)
        server.run(built, listener)


def _class_rows(result: dict[str, Any]) -> list[tuple[str, ...]]:
    if "unknown" in result:
        return [("(none of these)", "-")]
    name = result["class"] or f"(unsure: {result['top'][0]['class']})"
    return [(name, f"{result['probability']:.1%}")]


def print_results(
    results: Iterable[dict[str, Any]],
    as_json: bool,
    rows: Callable[[dict[str, Any]], list[tuple[str, ...]]],
) -> None:
    """Prints each picture's rows as they come, or one JSON list at the end."""
    from muskox import events

    kept, readable = [], False
    for result in results:
        if as_json:
            kept.append(result)
        if "error" in result:
            events.warn(f"Skipped {result['path']}: {result['error']}.")
            continue
        readable = True
        for row in [] if as_json else rows(result):
            print(format_row(result["path"], *row))
    if not readable:
        raise MuskoxError("No picture could be read. Give JPEG, PNG or other picture files.")
    if as_json:
        print(json.dumps(kept, indent=2))


def format_row(*cells: str) -> str:
    """Tab-separated. A tab or a line break in a name is spelt out, so it cannot forge a row."""
    return "\t".join(map(one_line, cells))
