"""The audit log: a line of JSON for each thing asked, sent, refused, invited or revoked."""

import hashlib
import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from muskox import files

FORMAT = 1
NAME = "audit.jsonl"


def measure(**parts: bytes) -> dict[str, object]:
    """Each part's size and hash. A site's and a coordinator's lines can be matched by them."""
    found: dict[str, object] = {}
    for name, content in parts.items():
        if content:
            found[f"{name}_bytes"] = len(content)
            found[f"{name}_sha256"] = hashlib.sha256(content).hexdigest()
    return found


def describe_request(header: bytes) -> dict[str, object]:
    """What a request is, for the log. It may be anything."""
    try:
        request = json.loads(header)
        found = {"what": request["do"], "round": request.get("task", request).get("round")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {"what": "unreadable"}
    return {
        name: str(value)[:40] if name == "what" else value
        for name, value in found.items()
        if isinstance(value, str | int)
    }


@dataclass(frozen=True)
class AuditLog:
    folder: Path

    def add(self, event: str, **details: object) -> None:
        """It is on the disk before the thing itself is sent."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"time": now, "event": event, **details, "format": FORMAT})
        with files.writing(path := self.folder / NAME):
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with os.fdopen(os.open(path, flags, files.OWNER_ONLY), "ab") as file:
                file.write(line.encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
