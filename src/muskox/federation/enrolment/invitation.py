"""The one file that a site needs: where the coordinator is, who it is, and a token."""

import os
import re
import ssl
import stat
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

import filelock
import tomli_w
from cryptography.exceptions import UnsupportedAlgorithm

from muskox import files
from muskox.config import toml_file
from muskox.documents import Document, digest
from muskox.errors import MuskoxError
from muskox.events import note, warn
from muskox.federation.enrolment import addresses, credentials

_HEADING = """\
# An invitation to a muskox federation. Whoever uses it first is the site, so keep it secret.
# muskox federation join THIS_FILE --data FOLDER
"""


class _Written(Document):
    FORMAT = 2
    FAULT = "is not an invitation, or was damaged on its way. Ask the coordinator for a new one."

    site: str
    address: str
    certificate: str
    token: str = ""
    key: str = ""  # format 1 had it in place of a token
    ca: str = ""
    expires: datetime | None = None  # the coordinator enforces it. This copy gives the reason


@dataclass(frozen=True)
class Invitation:
    site: str
    address: addresses.Address
    certificate: str
    token: str = field(repr=False)
    ca: str
    expires: datetime | None
    key: credentials.Key | None = field(default=None, repr=False)

    def write(self, path: Path) -> None:
        content = {"format": _Written.FORMAT} | vars(self) | {"address": str(self.address)}
        text = tomli_w.dumps({k: v for k, v in content.items() if v}, multiline_strings=True)
        files.write(path, _HEADING + text, private=True)

    def load_key(self, state: Path) -> credentials.Key:
        """The site's own key for this invitation, which is made at the first call."""
        if self.key:
            return self.key
        path = state / f"link-{digest(self.token)[:16]}.pem"
        with files.writing(path), filelock.FileLock(state / ".key.lock"):
            if not path.exists():
                files.write(path, credentials.private_text(credentials.new_key()), private=True)
        return credentials.read_key_file(path)

    def explain_refusal(self) -> str:
        if self.expires and self.expires.timestamp() < datetime.now(UTC).timestamp():
            return (
                f"The invitation of {self.site} expired on {self.expires:%Y-%m-%d at %H:%M} UTC, "
                "or was revoked. Ask the coordinator for a new one."
            )
        return f"The coordinator has revoked the invitation of {self.site}. Ask it for a new one."


def expiry(typed: str) -> datetime:
    """From 12h, 30d or 4w; or from a date, which holds to its end in UTC."""
    now, text = datetime.now(UTC).replace(microsecond=0), typed.strip().lower()
    try:
        if found := re.fullmatch(r"(\d{1,4}) *(h|d|w)(?:ours?|ays?|eeks?)?", text):
            end = now + int(found[1]) * timedelta(hours={"h": 1, "d": 24, "w": 168}[found[2]])
        else:
            end = datetime.combine(date.fromisoformat(text), time(23, 59, 59), UTC)
    except ValueError:
        end = now
    if end <= now:
        raise MuskoxError(
            f"--expires is '{typed}'. Give a time such as 30d, or a later YYYY-MM-DD."
        )
    return end


def read(path: Path) -> Invitation:
    if not path.is_file():
        fault = "is not a file" if path.exists() else "does not exist"
        raise MuskoxError(f"{path} {fault}. Give the file that `muskox federation invite` wrote.")
    try:
        content: object = toml_file.read_toml(path)
    except MuskoxError as error:
        if isinstance(error.__context__, OSError):
            raise
        content = None
    found = _Written.parse(content, path)
    try:
        credentials.trust(found.certificate, found.ca)
        key = None if found.token else credentials.read_key(found.key)
    except (ValueError, TypeError, UnsupportedAlgorithm, ssl.SSLError):
        raise MuskoxError(f"{path} {_Written.FAULT}") from None
    _keep_private(path)
    site, address = addresses.site_name(found.site), addresses.address(found.address)
    return Invitation(site, address, found.certificate, found.token, found.ca, found.expires, key)


def _keep_private(path: Path) -> None:
    """A file that came by mail or on a stick is readable by everyone."""
    if os.name != "posix" or not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return
    try:
        path.chmod(files.OWNER_ONLY)
        note(f"{path} holds a secret, so it is now readable by its owner alone.")
    except OSError:
        warn(f"{path} holds a secret, and others can read it. Run chmod 600 on it.")
