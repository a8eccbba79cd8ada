"""Options that several commands share."""

from typing import Annotated, Any

import typer

from muskox.errors import MuskoxError


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text)


def option(metavar: str, text: str, *, name: str | None = None, **more: Any) -> Any:
    """Without a `name`, it is called after its parameter."""
    return typer.Option(*([name] if name else []), metavar=metavar, help=text, **more)


def switch(name: str, text: str) -> Any:
    """A flag that has no --no- form."""
    return typer.Option(name, help=text)


def _permit(context: typer.Context, named: list[str] | None) -> list[str] | None:
    if named:
        from muskox import plugin_loader

        context.with_resource(plugin_loader.permit(named))
    return named


def _refuse_blank(key: str | None) -> str | None:
    if key is not None and not key.strip():
        raise MuskoxError("The API key is blank. Give a long random one.")
    return key


Host = Annotated[str, option("ADDRESS", "Any but loopback needs an API key.")]
Port = Annotated[int, option("N", "The port.", min=0, max=65535)]
ApiKey = Annotated[
    str | None,
    option(
        "KEY",
        "Callers must send it. The variable keeps it out of the list of processes.",
        envvar="MUSKOX_API_KEY",
        callback=_refuse_blank,
    ),
]
RecipeName = Annotated[
    str | None, argument("[PRESET | FILE.toml]", "Without one, tuned defaults apply.")
]
AsJson = Annotated[bool, switch("--json", "Print the results as JSON.")]
Changes = Annotated[
    list[str] | None, option("KEY=VALUE", "Change a setting, as in attack.eps=8/255.", name="--set")
]
Trade = Annotated[
    str, option("POINTS", "Give up at most so many points of robust accuracy, for clean.")
]
Plugins = Annotated[
    list[str] | None,
    option(
        "MODULE:ATTRIBUTE",
        "Let a run folder or a coordinator use this plug-in. Repeat it for each.",
        name="--plugin",
        callback=_permit,
    ),
]
