"""The two objects of the Flower App. The apps that users have written name them, so they stay."""

import shlex
import sys
import tomllib
from pathlib import Path

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from muskox.errors import MuskoxError, printable
from muskox.federation.transport.flower.relay import relay

client_app = ClientApp()
server_app = ServerApp()
client_app.query()(relay)


@server_app.main()
def _serve(grid: Grid, context: Context) -> None:
    try:
        _coordinate(grid, {key: str(value) for key, value in context.run_config.items()})
    except MuskoxError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        raise MuskoxError(str(error)) from None  # so that Flower records the run as failed


def _coordinate(grid: Grid, config: dict[str, str]) -> None:
    """The ClientApp loads this module for each message, so what is slow is imported here."""
    from muskox import events, plugin_loader
    from muskox.cli import federation, federation_site
    from muskox.config import recipes
    from muskox.federation.audit import AuditLog
    from muskox.federation.coordinator import serve
    from muskox.federation.status import StatusBoard
    from muskox.federation.transport.flower.link import GridLink
    from muskox.store.run_folder import RunFolder

    try:
        typed, changes = tomllib.loads(config["settings"]), shlex.split(config["set"])
        count, quorum = int(config["sites"]), int(config["quorum"]) or None
        deadline = float(config["deadline"])
    except ValueError as error:
        raise MuskoxError(f"The app's config cannot be read: {error}. Correct it.") from None
    federation.check_waiting(quorum, deadline)
    recipe = recipes.read(typed.pop("preset", None), typed | recipes.parse_assignments(changes))
    data = config["data"] or None
    options = serve.ServeOptions(
        quorum=quorum, deadline=deadline, data=data, is_default_out=not config["out"]
    )
    with events.shown(True), plugin_loader.permit(plugin_loader.list_plugins(recipe.settings)):
        (home := Path(config["dir"]).expanduser().absolute()).mkdir(0o700, True, exist_ok=True)
        out = Path(config["out"] or serve.default_out(home, recipe.preset or "run", recipe))
        with (folder := RunFolder(out.expanduser().absolute())).locked():
            (link := GridLink(grid)).wait_for_sites(max(1, count, quorum or 0), deadline)
            serve.check(folder, recipe.settings, options, sorted(link.sites()))
            log, board = AuditLog(home), StatusBoard(None)
            summary = serve.coordinate(folder, recipe, options, link, log, board)
    federation_site.print_summary(folder.path, summary)
