"""The coordinator's folder: its certificates, its address, and who is invited."""

import json
import secrets
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

import filelock
import tomli_w

from muskox import files, migrations
from muskox.config import toml_file
from muskox.documents import Document, Record, digest
from muskox.errors import MuskoxError, some, suggestion
from muskox.federation.audit import AuditLog, measure
from muskox.federation.enrolment import addresses, credentials
from muskox.federation.enrolment.invitation import Invitation

MOST_SITES = 256
INVITATION_DAYS = 14
_CONFIG, _SITES = "federation.toml", "sites.json"
_FAULT = "is not as `muskox federation init` wrote it. Restore it from a copy."


class Member(Record):
    """Its times are in seconds since 1970."""

    invitation: str  # the hash of its token
    key: str | None = None  # public. The site makes it, and the first to come is enrolled
    use_by: float | None = None
    expires: float | None = None

    @property
    def end(self) -> float | None:
        return self.use_by if self.key is None else self.expires

    @property
    def is_valid(self) -> bool:
        return self.end is None or self.end > time.time()


Roster = dict[str, Member]


class FirmTls(Record):
    """The paths of what a firm brings. Where they are empty, the coordinator is its own CA."""

    certificate: str = ""
    key: str = ""
    ca: str = ""


class _ConfigFile(Document, FirmTls):
    FAULT = _FAULT

    address: str
    listen: str


class _RosterFile(Document):
    FORMAT = 3
    FAULT = _FAULT

    sites: Roster

    migrated = staticmethod(migrations.roster)


@dataclass(frozen=True)
class CoordinatorFolder:
    path: Path
    address: addresses.Address
    listen: addresses.Address
    firm: FirmTls

    @classmethod
    def create(
        cls, path: Path, typed: str | None, listen: str | None = None, **brought: str | None
    ) -> "CoordinatorFolder":
        address = addresses.address(typed or socket.gethostname())
        if address.is_everywhere:
            raise MuskoxError(
                f"Sites cannot connect to {address.host}. Give --address the name or number by "
                "which they reach this machine."
            )
        _refuse_used(path)
        paths = {
            name: given if given == credentials.SYSTEM else str(Path(given).expanduser().absolute())
            for name, given in brought.items()
            if given
        }
        where = addresses.address(listen) if listen else address.listening
        folder = cls(path, address, where, FirmTls(**paths))
        folder._read_ca()
        if folder.firm.certificate or folder.firm.key:
            folder.load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        with files.writing(path):
            path.mkdir(parents=True, exist_ok=True)
            path.chmod(0o700)
        key = credentials.new_key()
        files.write(folder.key, credentials.private_text(key), private=True)
        files.write(folder.certificate, credentials.issue_authority(key))
        _RosterFile(sites={}).write(path / _SITES)
        files.write(
            folder.config,
            f"format = {_ConfigFile.FORMAT}\n"
            f'address = "{folder.address}"  # what invitations tell sites to connect to\n'
            f'listen = "{folder.listen}"  # where `serve` listens\n' + tomli_w.dumps(paths),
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
        return cls(path, addresses.address(found.address), addresses.address(found.listen), found)

    @property
    def certificate(self) -> Path:
        return self.path / "certificate.pem"

    @property
    def key(self) -> Path:
        return self.path / "key.pem"

    @property
    def config(self) -> Path:
        return self.path / _CONFIG

    @property
    def audit(self) -> AuditLog:
        return AuditLog(self.path)

    def load_certificate(self, context: ssl.SSLContext) -> None:
        """Each call renews it: a firm's is read again, and the coordinator's own is issued anew."""
        chain, key = self.firm.certificate, self.firm.key
        if not (chain or key):
            authority = credentials.read_key_file(self.key)
            issued = credentials.issue_server(authority, self.address.host)
            files.write(self.path / (chain := "server.pem"), issued, private=True)
        try:
            context.load_cert_chain(self._locate(chain), self._locate(key or chain), password="")
        except OSError as error:
            reason = "they are no pair" if isinstance(error, ssl.SSLError) else error.strerror
            raise MuskoxError(
                f"Cannot use the certificate '{chain}' with the key '{key or chain}': {reason}. "
                "Give both in PEM, and the key without a password."
            ) from None

    def members(self) -> Roster:
        """Each request asks, so that revoking takes effect at once."""
        try:
            return _parse_roster((path := self.path / _SITES).read_bytes(), path)
        except (OSError, ValueError):
            raise MuskoxError(f"{self.path / _SITES} {_FAULT}") from None

    def roster(self) -> Roster:
        """Those whose invitations hold now."""
        return {name: member for name, member in self.members().items() if member.is_valid}

    def find_member(self, key: str, token: str) -> tuple[str, Member] | None:
        """An earlier release's invitation has no token, and is known by its key."""
        wanted = digest(token) if token else None
        for name, member in self.members().items():
            if (member.invitation == wanted if token else member.key == key) and member.is_valid:
                return name, member
        return None

    def invite(self, typed: str, out: Path | None, expires: datetime | None = None) -> Path:
        name = addresses.site_name(typed)
        file_name = f"{name.replace(' ', '-')}.invitation"
        target = Path(file_name) if out is None else out / file_name if out.is_dir() else out
        use_by = expires or datetime.now(UTC).replace(microsecond=0) + timedelta(INVITATION_DAYS)
        with self._edit_roster() as members:
            if known := _find_site(name, roster := self.roster()):
                raise MuskoxError(
                    f"{known} is already invited. To replace its invitation, revoke it first."
                )
            if len(roster) >= MOST_SITES:
                raise MuskoxError(f"{MOST_SITES} sites are invited, the limit. Revoke one first.")
            if target.exists():
                raise MuskoxError(f"{target} exists. Delete it, or choose another --out.")
            token, authority = secrets.token_urlsafe(), self._read_authority()
            Invitation(name, self.address, authority, token, self._read_ca(), use_by).write(target)
            members.pop(_find_site(name, members) or name, None)  # one that has expired
            members[name] = Member(
                invitation=digest(token),
                use_by=use_by.timestamp(),
                expires=expires.timestamp() if expires else None,
            )
            self.audit.add("invited", site=name, expires=expires and expires.isoformat())
        return target

    def enrol(self, name: str, member: Member, key: str) -> None:
        with self._edit_roster() as members:
            if members.get(name) != member:
                raise MuskoxError(f"{name} was revoked.")
            self.audit.add("enrolled", site=name, **measure(key=key.encode()))
            members[name] = member.changed(key=key)

    def revoke(self, typed: str) -> str:
        with self._edit_roster() as members:
            if not (name := _find_site(addresses.site_name(typed), members)):
                hint = suggestion(typed, members) if members else "No site is."
                raise MuskoxError(f"'{typed}' is not invited. {hint}")
            key = members.pop(name).key or ""
            self.audit.add("revoked", site=name, **measure(key=key.encode()))
        return name

    def _locate(self, written: str) -> Path:
        return self.path / Path(written).expanduser()

    def _read_authority(self) -> str:
        try:
            return self.certificate.read_text("ascii")
        except (OSError, UnicodeError):
            raise MuskoxError(f"{self.certificate} {_FAULT}") from None

    def _read_ca(self) -> str:
        ca = self.firm.ca or credentials.SYSTEM * bool(self.firm.certificate)
        return ca if ca in {"", credentials.SYSTEM} else credentials.read_ca(str(self._locate(ca)))

    @contextmanager
    def _edit_roster(self) -> Iterator[Roster]:
        with files.writing(self.path), filelock.FileLock(self.path / ".lock"):
            members = dict(self.members())
            yield members
            _RosterFile(sites=members).write(self.path / _SITES)


@lru_cache(1)
def _parse_roster(content: bytes, path: Path) -> Roster:
    return _RosterFile.parse(json.loads(content), path).sites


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
