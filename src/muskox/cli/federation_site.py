"""The commands of `muskox federation` that a site types."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from muskox import extras
from muskox.cli.flags import Plugins, option, switch
from muskox.errors import MuskoxError, printable, some

if TYPE_CHECKING:
    from muskox.federation.site.site_folder import SiteFolder
    from muskox.store.records import Summary

InvitationFile = Annotated[Path, typer.Argument(help="The file that the coordinator sent.")]
Authority = Annotated[
    str | None,
    option(
        "FILE",
        "The CA that signed the certificate which sites are shown, or 'system'.",
        name="--ca",
    ),
]
State = Annotated[
    Path | None,
    option("DIR", "Where the site keeps its key, budget and audit log, from run to run."),
]


def join(
    invitation: InvitationFile,
    data: Annotated[str, option("FOLDER", "This site's images: a folder, or an .npz file.")],
    out: Annotated[
        Path | None, option("DIR", "Where the final model goes. The default is under runs/.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        option(
            "KEY=VALUE",
            "What is this site's to choose, such as device, data.group or evaluation.alone.",
            name="--set",
        ),
    ] = None,
    policy: Annotated[
        Path | None, option("FILE", "The limits that a run must keep to, in TOML.")
    ] = None,
    dry_run: Annotated[
        bool, switch("--dry-run", "Show what would leave this site, and send none of it.")
    ] = False,
    new_run: Annotated[
        bool, switch("--new-run", "Agree to another run, or to changed settings.")
    ] = False,
    unmasked: Annotated[
        bool, switch("--unmasked", "Agree to a run whose coordinator reads each update.")
    ] = False,
    state: State = None,
    ca: Authority = None,
    flower: Annotated[int | None, typer.Option(hidden=True)] = None,
    _plugins: Plugins = None,
) -> None:
    """Take part as a site, until it has the final model."""
    extras.require("federation")
    from muskox import events
    from muskox.config import recipes
    from muskox.federation.enrolment import addresses, credentials
    from muskox.federation.enrolment import invitation as invitations

    with events.shown(True):
        if flower:
            from muskox.federation.transport.flower.relay import RelayNode

            invited, relay = None, RelayNode(name := addresses.site_name(str(invitation)), flower)
            if dry_run:
                raise MuskoxError("A SuperNode cannot ask for a run's terms. Leave out --dry-run.")
        else:
            invited = invitations.read(invitation.expanduser())
            invited = replace(invited, ca=credentials.read_ca(ca) if ca else invited.ca)
            name = invited.site
        source = recipes.load(None, {"data.source": data}).data.source
        own = recipes.parse_assignments(changes or [])
        events.note(f"Starting as {name}. Loading PyTorch.")

        from muskox import plugin_loader
        from muskox.federation.site.dry_run import describe, fetch_offer
        from muskox.federation.site.join import Site, SiteOptions, take_part
        from muskox.federation.site.policy import Policy, read_policy
        from muskox.federation.site.site_folder import SiteFolder
        from muskox.federation.transport.https.node import Node

        limits = read_policy(policy.expanduser()) if policy else Policy()
        options = SiteOptions(settings=own, policy=limits, new_run=new_run, unmasked=unmasked)
        with plugin_loader.permit(limits.plugins or []):
            place = None if dry_run else out and out.expanduser()
            if invited:
                home = SiteFolder.invited(invited, state)
            else:
                home = SiteFolder.named(name, state, "flower")
            site = Site(name, source, place, home, options)
            if invited and dry_run:
                with closing(site):
                    text, objections = describe(fetch_offer(invited, site), site)
                print(printable(text))
                if objections:
                    raise MuskoxError(f"This site would refuse it: {some(objections)}.")
                return
            folder = take_part(Node(invited, home.path) if invited else relay, site)
    if summary := folder.summary():
        print_summary(folder.path, summary)


def fingerprint(invitation: InvitationFile, state: State = None) -> None:
    """Print this site's fingerprint, for the other sites to pin in their policies."""
    folder = _open_folder(invitation, state)
    from muskox.privacy.secure_aggregation import primitives

    print(primitives.fingerprint(folder.identity))


def status(invitation: Path, state: Path | None) -> tuple[dict[str, Any], list[str]]:
    folder = _open_folder(invitation, state)
    from muskox.config.settings import PrivacySettings
    from muskox.privacy import accountant

    consent = folder.consent()
    delta = (consent.settings if consent else {}).get("privacy.delta", PrivacySettings().delta)
    accounts = accountant.Accountant(folder.ledger, consent.run if consent else "")
    found = {
        "run": consent and consent.folder,
        "round": consent.round if consent else 0,
        "rounds": consent and consent.rounds,
        "ended": bool(consent and consent.has_ended),
        "epsilon": accounts.spent(delta),
        "epsilon_ever": accounts.spent(delta, ever=True),
        "delta": delta,
        "unprotected_runs": len(accounts.ledger().unprotected),
        "state": str(folder.path),
    }
    lines = ["This site has joined no run."]
    if consent:
        stage = f"round {consent.round:,} of {consent.rounds:,}"
        lines = [f"{consent.folder}: {'has ended' if consent.has_ended else stage}."]
        lines += [f"Spent in this run: epsilon {found['epsilon']:.3g}."] * bool(found["epsilon"])
    lines.append(f"Spent in all: {accountant.summary(folder.ledger, delta)}.")
    return found, [*lines, f"Audit log: {folder.path / 'audit.jsonl'}"]


def _open_folder(invitation: Path, state: Path | None) -> "SiteFolder":
    extras.require("federation")
    from muskox.federation.enrolment import invitation as invitations
    from muskox.federation.site.site_folder import SiteFolder

    return SiteFolder.invited(invitations.read(invitation.expanduser()), state)


def print_summary(run: Path, summary: "Summary") -> None:
    from muskox import events
    from muskox.cli import terminal

    for warning in summary.evaluation.warnings if summary.evaluation else ():
        events.warn(warning.message)
    print(terminal.format_run(run, summary))
