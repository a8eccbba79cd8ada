"""The audit log: a line of JSON for each thing asked, sent, refused, invited or revoked."""

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from muskox import files
from muskox.federation.transport.interface import Link, Lost, Outcome, Packet, Presence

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
        inner = request.get("task") or request.get("label") or request
        found = {"what": request["do"], "of": inner.get("step"), "round": inner.get("round")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {"what": "unreadable"}
    return {
        name: str(value)[:40] if isinstance(value, str) else value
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
        files.append_line(self.folder / NAME, line, private=True)


class AuditedLink:
    """The coordinator's link, with all that crosses it written into the log."""

    def __init__(self, link: Link, log: AuditLog) -> None:
        self._link, self._log, self._invited = link, log, set(link.sites())
        self._asked: dict[str, dict[str, object]] = {}

    def sites(self) -> dict[str, Presence]:
        present = self._link.sites()
        for site in sorted(self._invited - present.keys()):
            self._log.add("shut out", site=site)  # revoked, or expired
        self._invited = set(present)
        return present

    def send(self, headers: dict[str, bytes], tensors: bytes, reply_limit: int) -> None:
        shared = measure(tensors=tensors)
        for site, header in headers.items():
            self._asked[site] = kind = describe_request(header)
            self._log.add("asked", site=site, **kind, **measure(header=header), **shared)
        self._link.send(headers, tensors, reply_limit)

    def receive(self, timeout: float) -> dict[str, Outcome]:
        for site, outcome in (outcomes := self._link.receive(timeout)).items():
            if isinstance(outcome, Packet | Lost):  # one that is refused is logged with its reason
                event = "lost" if isinstance(outcome, Lost) else "received"
                details = self._asked.get(site, {}) | measure(**vars(outcome))
                self._log.add(event, site=site, **details)
        return outcomes
