"""A link that writes all that crosses it into the audit log."""

from muskox.federation import audit
from muskox.federation.audit import AuditLog
from muskox.federation.transport.interface import Link, Outcome, Packet, Presence, Refused


class AuditedLink:
    def __init__(self, link: Link, log: AuditLog) -> None:
        self._link, self._log = link, log
        self._asked: dict[str, dict[str, object]] = {}
        self._invited = set(link.sites())

    def sites(self) -> dict[str, Presence]:
        present = self._link.sites()
        for site in sorted(self._invited - present.keys()):
            self._log.add("shut out", site=site)  # revoked, or expired
        self._invited = set(present)
        return present

    def send(self, headers: dict[str, bytes], tensors: bytes, reply_limit: int) -> None:
        shared = audit.measure(tensors=tensors)
        for site, header in headers.items():
            self._asked[site] = kind = audit.describe_request(header)
            self._log.add("asked", site=site, **kind, **audit.measure(header=header), **shared)
        self._link.send(headers, tensors, reply_limit)

    def receive(self, timeout: float) -> dict[str, Outcome]:
        outcomes = self._link.receive(timeout)
        for site, outcome in outcomes.items():
            if isinstance(outcome, Packet):
                sizes = audit.measure(header=outcome.header, tensors=outcome.tensors)
                self._log.add("received", site=site, **self._asked.get(site, {}), **sizes)
            elif not isinstance(outcome, Refused):  # which is logged with its reason
                self._log.add("lost", site=site, **self._asked.get(site, {}))
        return outcomes

    def offer(self, content: bytes) -> None:
        self._link.offer(content)

    def notify(self, site: str, text: str) -> None:
        self._link.notify(site, text)
