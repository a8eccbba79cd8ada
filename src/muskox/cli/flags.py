"""Options that several commands share."""

from typing import Annotated

import typer

from muskox.errors import MuskoxError


def _permit(context: typer.Context, named: list[str] | None) -> list[str] | None:
    if named:
        from muskox import plugin_loader

        context.with_resource(plugin_loader.permit(named))
    return named


def _refuse_blank(key: str | None) -> str | None:
    if key is not None and not key.strip():
        raise MuskoxError("The API key is blank. Give a long random one.")
    return key


Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs an API key.")]
Port = Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="The port.")]
ApiKey = Annotated[
    str | None,
    typer.Option(
        metavar="KEY",
        envvar="MUSKOX_API_KEY",
        callback=_refuse_blank,
        help="Callers must send it. The variable keeps it out of the list of processes.",
    ),
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in attack.eps=8/255."),
]
Trade = Annotated[
    str,
    typer.Option(
        metavar="POINTS", help="Give up at most so many points of robust accuracy, for clean."
    ),
]
Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        metavar="MODULE:ATTRIBUTE",
        callback=_permit,
        help="Let a run folder or a coordinator use this plug-in. Repeat it for each.",
    ),
]
