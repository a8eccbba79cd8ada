"""The coordinator's folder: its certificate, its address, and who is invited."""

import math
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import filelock
from pydantic import Field

from muskox import files
from muskox.config import toml_file
from muskox.documents import Document
from muskox.errors import MuskoxError, some, suggestion
from muskox.federation.audit import AuditLog, measure
from muskox.federation.enrolment import addresses, credentials
from muskox.federation.enrolment.invitation import Invitation

MOST_SITES = 256
_CONFIG, _SITES = "federation.toml", "sites.json"
_FAULT = "is not as `muskox federation init` wrote it. Restore it from a copy."

Roster = dict[str, str]  # each invited site's public key


class _ConfigFile(Document):
    FAULT = _FAULT

    address: str
    listen: str


class _RosterFile(Document):
    FORMAT = 2
    FAULT = _FAULT

    sites: Roster
    expires: dict[str, float] = Field(default={})  # in seconds since 1970


@dataclass(frozen=True)
class CoordinatorFolder:
    path: Path
    address: addresses.Address
    listen: addresses.Address

    @classmethod
    def create(cls, path: Path, typed_address: str | None) -> "CoordinatorFolder":
        address = addresses.address(typed_address or socket.gethostname())
        if address.is_everywhere:
            raise MuskoxError(
                f"Sites cannot connect to {address.host}. Give --address the name or number by "
                "which they reach this machine."
            )
        _refuse_used(path)
        folder = cls(path, address, address.listening)
        with files.writing(path):
            path.mkdir(parents=True, exist_ok=True)
            path.chmod(0o700)
        key = credentials.new_key()
        files.write(folder.key, credentials.private_text(key), private=True)
        files.write(folder.certificate, credentials.certificate(key))
        _RosterFile(sites={}).write(path / _SITES)
        files.write(
            folder.config,
            f"format = {_ConfigFile.FORMAT}\n"
            f'address = "{folder.address}"  # what invitations tell sites to connect to\n'
            f'listen = "{folder.listen}"  # where `serve` listens\n',
        )
        return folder

    @classmethod
    def existing(cls, path: Path) -> "CoordinatorFolder":
        config = path / _CONFIG
        if not config.is_file():
            raise MuskoxError(
                f"{path} is not a coordinator's folder. Make one with `muskox federation init`, or "
                "say where it is with --dir."
            )
        found = _ConfigFile.parse(toml_file.read_toml(config), config)
        return cls(path, addresses.address(found.address), addresses.address(found.listen))

    @property
    def certificate(self) -> Path:
        return self.path / "certificate.pem"

    @property
    def key(self) -> Path:
        return self.path / "key.pem"

    @property
    def config(self) -> Path:
        return self.path / _CONFIG

    def certificate_text(self) -> str:
        try:
            return self.certificate.read_text("ascii")
        except (OSError, UnicodeError):
            raise MuskoxError(f"{self.certificate} {_FAULT}") from None

    def roster(self) -> Roster:
        """Those whose invitations hold now."""
        invited, now = _RosterFile.read(self.path / _SITES), time.time()
        return {k: v for k, v in invited.sites.items() if invited.expires.get(k, math.inf) > now}

    def expiries(self) -> dict[str, datetime]:
        ends = _RosterFile.read(self.path / _SITES).expires
        return {site: datetime.fromtimestamp(end, UTC) for site, end in ends.items()}

    @property
    def audit(self) -> AuditLog:
        return AuditLog(self.path)

    def invite(self, typed: str, out: Path | None, expires: datetime | None = None) -> Path:
        name = addresses.site_name(typed)
        file_name = f"{name.replace(' ', '-')}.invitation"
        target = Path(file_name) if out is None else out / file_name if out.is_dir() else out
        with self._edit_roster() as (roster, ends):
            if known := _find_site(name, roster):
                raise MuskoxError(
                    f"{known} is already invited. To replace its invitation, revoke it first."
                )
            if len(roster) >= MOST_SITES:
                raise MuskoxError(f"{MOST_SITES} sites are invited, the limit. Revoke one first.")
            if target.exists():
                raise MuskoxError(f"{target} exists. Delete it, or choose another --out.")
            key = credentials.new_key()
            Invitation(name, self.address, self.certificate_text(), key, expires).write(target)
            roster[name] = credentials.public_text(key)
            ends.pop(name, None)
            ends |= {name: expires.timestamp()} if expires else {}
            until = expires and expires.isoformat()
            self.audit.add(
                "invited", site=name, expires=until, **measure(key=roster[name].encode())
            )
        return target

    def revoke(self, typed: str) -> str:
        with self._edit_roster() as (roster, ends):
            if not (name := _find_site(addresses.site_name(typed), roster)):
                hint = suggestion(typed, roster) if roster else "No site is."
                raise MuskoxError(f"'{typed}' is not invited. {hint}")
            ends.pop(name, None)
            self.audit.add("revoked", site=name, **measure(key=roster.pop(name).encode()))
        return name

    @contextmanager
    def _edit_roster(self) -> Iterator[tuple[Roster, dict[str, float]]]:
        with files.writing(self.path), filelock.FileLock(self.path / ".lock"):
            roster, ends = self.roster(), dict(_RosterFile.read(self.path / _SITES).expires)
            yield roster, ends
            _RosterFile(sites=roster, expires=ends).write(self.path / _SITES)


def _find_site(name: str, roster: Roster) -> str | None:
    return next((known for known in roster if known.casefold() == name.casefold()), None)


def _refuse_used(path: Path) -> None:
    if (path / _CONFIG).exists():
        raise MuskoxError(
            f"{path} is already a coordinator's folder, and a new certificate would void its "
            f"invitations. To change its address, edit {_CONFIG}; or choose another --dir."
        )
    if path.is_file():
        raise MuskoxError(f"{path} is a file. Give --dir a new or empty folder.")
    if found := files.occupants(path):
        raise MuskoxError(
            f"{path} holds other files ({some(found, 3)}). Give --dir a new or empty folder."
        )
