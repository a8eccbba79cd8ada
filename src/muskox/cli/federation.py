"""`muskox federation`: training across machines."""

import json
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from muskox import extras, files
from muskox.cli import federation_site
from muskox.cli.flags import Changes, Plugins, RecipeName, argument, option, switch
from muskox.cli.plain_app import PlainApp
from muskox.errors import MuskoxError, printable

if TYPE_CHECKING:
    from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder

app = PlainApp(help="Train across machines. Each site's images stay at the site.")

_DEFAULT_DIR = Path("federation")
CoordinatorDir = Annotated[Path, option("DIR", "The coordinator's folder.", name="--dir")]
Name = Annotated[str, argument("NAME", "The site's name.")]
Quorum = Annotated[
    int | None, option("N", "The fewest replies that make a round. The default is a majority.")
]
Deadline = Annotated[float, option("SECONDS", "How long a round with a quorum waits for the rest.")]
TestImages = Annotated[
    str | None, option("NAME_OR_PATH", "Test images of the coordinator's own, if any.")
]
_FLOWER_APP = """\
# Written by `muskox federation flower-app`. It holds no code: every machine runs its own muskox.
[project]
name = "muskox-federation"
version = "1.0.0"
description = "Federated adversarial training with muskox"
license = "MIT"
dependencies = []

[tool.flwr.app]
publisher = "muskox"

[tool.flwr.app.components]
serverapp = "muskox.cli.flower:server_app"
clientapp = "muskox.cli.flower:client_app"

# `flwr run --run-config` changes these. Paths are on the SuperLink's machine.
[tool.flwr.app.config]
set = ""  # more settings, as in "rounds=40 attack.eps=4/255"
sites = 0  # how many to wait for. 0 begins with those that are connected
dir = "federation"  # for the audit log
out = ""  # the run folder. The default is under dir/runs/
"""


def check_waiting(quorum: int | None, deadline: float) -> None:
    if quorum is not None and quorum < 1:
        raise MuskoxError(f"--quorum is {quorum}. Give a number of sites, 1 or more.")
    if not 0 < deadline < math.inf:
        raise MuskoxError(f"--deadline is {deadline:g}. Give a number of seconds above 0.")


def _open_folder(directory: Path) -> "CoordinatorFolder":
    extras.require("federation")
    from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder

    return CoordinatorFolder.existing(directory.expanduser())


@app.command()
def init(
    address: Annotated[
        str | None,
        option(
            "HOST[:PORT]",
            "Where sites reach this machine. The default is its host name, and port 9092.",
        ),
    ] = None,
    listen: Annotated[
        str | None, option("HOST[:PORT]", "Where to listen, behind a reverse proxy.")
    ] = None,
    certificate: Annotated[
        str | None, option("FILE", "Your own TLS certificate, with its chain.")
    ] = None,
    key: Annotated[str | None, option("FILE", "That certificate's key.")] = None,
    ca: federation_site.Authority = None,
    directory: CoordinatorDir = _DEFAULT_DIR,
) -> None:
    """Make the coordinator's folder, with its keys."""
    extras.require("federation")
    from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder

    folder = CoordinatorFolder.create(
        directory.expanduser(), address, listen, certificate=certificate, key=key, ca=ca
    )
    where = "" if directory == _DEFAULT_DIR else f" --dir {shlex.quote(str(directory))}"
    made = f"Made {folder.path}. Sites will connect to {folder.address}"
    print(printable(f"{made}; {folder.config} can change that."))
    print(printable(f"Next, for each site: muskox federation invite NAME{where}"))


@app.command()
def invite(
    name: Name,
    out: Annotated[Path | None, option("FILE", "The default is NAME.invitation.")] = None,
    expires: Annotated[
        str | None,
        option(
            "WHEN",
            "Shut the site out after this, such as 30d or 2027-06-30. Without it, a site "
            "that joins within 14 days stays.",
        ),
    ] = None,
    directory: CoordinatorDir = _DEFAULT_DIR,
) -> None:
    """Write the one file that a site needs in order to join."""
    folder = _open_folder(directory)
    from muskox.federation.enrolment.invitation import expiry, read

    end = None if expires is None else expiry(expires)
    path = folder.invite(name, out and out.expanduser(), end)
    works = f"It works once, until {read(path).expires:%Y-%m-%d %H:%M} UTC"
    print(printable(f"Wrote {path}. {works}. Hand it over as you would a password."))
    command = f"muskox federation join {shlex.quote(path.name)} --data FOLDER"
    print(printable(f"The site runs: {command}"))


@app.command()
def revoke(name: Name, directory: CoordinatorDir = _DEFAULT_DIR) -> None:
    """Shut a site out, at once if training is under way."""
    print(f"Revoked {_open_folder(directory).revoke(name)}.")


@app.command()
def serve(
    recipe: RecipeName = None,
    changes: Changes = None,
    quorum: Quorum = None,
    deadline: Deadline = 600,
    data: TestImages = None,
    out: Annotated[
        Path | None, option("DIR", "The run folder. The default is under DIR/runs/.")
    ] = None,
    directory: CoordinatorDir = _DEFAULT_DIR,
    _plugins: Plugins = None,
) -> None:
    """Run the training with the invited sites. The same command again resumes it."""
    from muskox.config import recipes

    given = recipes.read(recipe, recipes.parse_assignments(changes or []))
    check_waiting(quorum, deadline)
    folder = _open_folder(directory)

    from muskox import events, plugin_loader
    from muskox.federation.coordinator import serve as coordinator

    options = coordinator.ServeOptions(
        quorum=quorum, deadline=deadline, data=data, is_default_out=out is None
    )
    with events.shown(True), plugin_loader.permit(plugin_loader.list_plugins(given.settings)):
        label = Path(recipe or "run").stem
        out = out.expanduser() if out else coordinator.default_out(folder.path, label, given)
        summary = coordinator.serve(folder, given, out, options)
    federation_site.print_summary(out, summary)


@app.command()
def flower_app(
    out: Annotated[Path, option("DIR", "A new folder for the app.")],
    recipe: RecipeName = None,
    changes: Changes = None,
    quorum: Quorum = None,
    deadline: Deadline = 600,
    data: TestImages = None,
) -> None:
    """Write a Flower App that does what `serve` does, for a SuperLink and its SuperNodes."""
    import tomli_w

    from muskox.config import recipes

    given = recipes.read(recipe, recipes.parse_assignments(changes or []))
    check_waiting(quorum, deadline)
    path = out.expanduser() / "pyproject.toml"
    if path.exists() and not path.read_bytes().startswith(_FLOWER_APP[:44].encode()):
        raise MuskoxError(f"{path} is another project's. Choose another --out.")
    settings = tomli_w.dumps(({"preset": given.preset} if given.preset else {}) | given.typed)
    config = {"quorum": quorum or 0, "deadline": deadline, "data": data or "", "settings": settings}
    files.write(path, _FLOWER_APP + tomli_w.dumps(config, multiline_strings=True))
    print(printable(f"Wrote {path}. Next: flwr run {shlex.quote(str(out))} SUPERLINK --stream"))


app.command()(federation_site.join)
app.command()(federation_site.fingerprint)


@app.command()
def status(
    invitation: Annotated[
        Path | None, typer.Argument(help="At a site, its invitation. At the coordinator, nothing.")
    ] = None,
    directory: CoordinatorDir = _DEFAULT_DIR,
    state: federation_site.State = None,
    as_json: Annotated[bool, switch("--json", "Print it as JSON.")] = False,
) -> None:
    """Show the round, each site's state, and the privacy budget that is spent."""
    if invitation:
        found, lines = federation_site.status(invitation, state)
    else:
        folder = _open_folder(directory)
        from muskox.federation.status import read

        lines = _status_lines(found := read(folder))
    print(json.dumps(found, indent=2) if as_json else printable("\n".join(lines)))


def _status_lines(found: dict[str, Any]) -> list[str]:
    is_stopped = not found["serving"] and found["stage"] != "Finished"
    lines = [found["stage"] + (", and `serve` is not running." if is_stopped else ".")]
    if found["run"]:
        done = f"{found['round']:,} of {found['rounds']:,} rounds done"
        masked = "masked" if found["secure_aggregation"] else "not masked"
        lines.append(f"{found['run']}: {done}, {masked}.")
    width = max(map(len, found["sites"]), default=0)
    for name, site in found["sites"].items():
        facts = [site["state"]]
        if site["last_round"]:
            facts.append(f"last in round {site['last_round']:,}")
        if found["budget"]:
            facts.append(f"epsilon {site['epsilon'] or 0:.3g} of {found['budget']:g}")
        if site["expires"]:
            facts.append(f"until {site['expires'][:16]} UTC")
        lines.append(f"  {name:<{width}}  {'; '.join(facts)}")
    return lines
