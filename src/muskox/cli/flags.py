"""Options that several commands share."""

from typing import Annotated

import typer


def _permit(context: typer.Context, named: list[str] | None) -> list[str] | None:
    if named:
        from muskox import plugin_loader

        context.with_resource(plugin_loader.permit(named))
    return named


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
