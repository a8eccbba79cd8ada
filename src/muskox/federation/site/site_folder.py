"""What a site keeps from run to run: its key, its consent, its privacy ledger and its audit log."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
from pydantic import Field

from muskox import files, migrations
from muskox.documents import Document, digest
from muskox.federation.audit import AuditLog
from muskox.federation.enrolment.invitation import Invitation
from muskox.privacy.secure_aggregation import primitives


class _Key(Document):
    secret: str


class Consent(Document):
    """The run that this site has joined."""

    FORMAT = 2

    run: str
    folder: str
    settings: dict[str, Any]  # those that decide what is learnt from its images
    rounds: int
    classes: list[str]
    peers: list[str]
    code: dict[str, str]
    round: int = 0
    trainings: int = 0
    scorings: int = 0
    has_ended: bool = False
    client: int | None = None  # its number, which its tasks' seeds come from
    models: dict[int, str] = Field(default={})  # by round, as a hash

    migrated = staticmethod(migrations.consent)


class Told(Document):
    """What it has answered before a run. A second answer could be subtracted from the first."""

    holdings: str | None = None  # a hash of the question and the answer
    compared_with: list[str] | None = None
    common: str | None = None  # a hash of the class names that two sites were said to have


@dataclass(frozen=True)
class SiteFolder:
    path: Path
    coordinator: str = ""  # a site may be in several federations, on one budget

    @classmethod
    def invited(cls, invitation: Invitation, path: Path | None) -> "SiteFolder":
        return cls.named(invitation.site, path, digest(invitation.certificate.split())[:16])

    @classmethod
    def named(cls, site: str, path: Path | None = None, coordinator: str = "") -> "SiteFolder":
        path = path.expanduser() if path else files.state_home() / "sites" / site.replace(" ", "-")
        with files.writing(path):
            path.mkdir(0o700, parents=True, exist_ok=True)
        return cls(path, coordinator)

    @cached_property
    def secret(self) -> str:
        """Made here. The key in an invitation will not do, since the coordinator made that one."""
        path = self.path / "key.json"
        with files.writing(path), filelock.FileLock(self.path / ".key.lock"):
            if not path.exists():
                new = _Key(secret=primitives.new_secret())
                files.write(path, json.dumps(new.versioned()), private=True)
        return _Key.read(path).secret

    @property
    def identity(self) -> str:
        return primitives.public_identity(self.secret)

    @property
    def audit(self) -> AuditLog:
        return AuditLog(self.path)

    @property
    def ledger(self) -> Path:
        return self.path / "budget.json"

    def masks(self, run: str) -> Path:
        return self.path / f"masks-{run}.json"

    @property
    def compared(self) -> Path:
        """What it has signed while comparing classes, before there is a run."""
        return self.masks(f"classes-{self.coordinator}")

    @property
    def told(self) -> Path:
        return self.path / f"told-{self.coordinator}.json"

    def forget_answers(self) -> None:
        for path in (self.compared, self.told):
            path.unlink(missing_ok=True)

    def images(self, run: str) -> Path:
        return self.path / f"images-{run}.safetensors"

    @property
    def agreed(self) -> Path:
        return self.path / f"consent-{self.coordinator}.json"

    def consent(self) -> Consent | None:
        return Consent.read_if_there(self.agreed)
