"""Sending a request to several sites, any of which may be slow, absent, restarted or wrong."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from muskox.errors import some
from muskox.events import note
from muskox.federation.audit import AuditLog
from muskox.federation.coordinator import reply_checks
from muskox.federation.coordinator.audited_link import AuditedLink
from muskox.federation.coordinator.reply_checks import BadReplyError
from muskox.federation.protocol import messages
from muskox.federation.status import StatusBoard
from muskox.federation.transport.interface import Link, Lost, Outcome, Packet, Presence, Refused
from muskox.store.records import Holdings

T = TypeVar("T")

GRACE_SECONDS = 30  # a site that has been silent for less may only be restarting
_TICK_SECONDS = 0.25
_STATUS_SECONDS = 0.5
_QUIET_SECONDS = 3  # a wait that is shorter than this is not worth a line
_REMINDER_SECONDS = 300


class ReplanError(Exception):
    """The round cannot reach its quorum as planned, and the list of sites has changed since."""


def majority(sites: int) -> int:
    return sites // 2 + 1


@dataclass(frozen=True, kw_only=True, eq=False)
class Broadcast(Generic[T]):
    """A request to several sites, and how to read their replies."""

    label: str
    sites: Callable[[], Collection[str]]
    request: Callable[[str], messages.Header]
    read: Callable[[str, Packet], T]
    needed: Callable[[int], int] = lambda asked: 0  # the quorum, from the number of sites asked
    founders: tuple[Collection[str], int] = ((), 0)  # the quorum must also hold so many of these
    tensors: bytes = b""
    reply_limit: int = messages.SMALL_REPLY


@dataclass
class Replies(Generic[T]):
    """The replies to a broadcast so far."""

    accepted: dict[str, T] = field(default_factory=dict)
    faults: dict[str, BadReplyError] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)
    needed: int = 0
    founders: tuple[Collection[str], int] = ((), 0)
    working: set[str] = field(default_factory=set)  # online, and not busy with an older broadcast
    returning: set[str] = field(default_factory=set)  # offline, but not for long yet
    seconds: float = 0.0

    @property
    def has_quorum(self) -> bool:
        return self.are_enough(self.accepted)

    @property
    def is_hopeless(self) -> bool:
        return not self.are_enough([site for site in self.asked if site not in self.faults])

    def are_enough(self, sites: Collection[str]) -> bool:
        founders, fewest = self.founders
        return len(sites) >= self.needed and sum(site in founders for site in sites) >= fewest

    @property
    def missing(self) -> list[str]:
        return [site for site in self.asked if site not in self.accepted]

    def failed_with(self, kind: type[BadReplyError]) -> list[str]:
        return [site for site, fault in self.faults.items() if isinstance(fault, kind)]


@dataclass(frozen=True)
class _Pending:
    broadcast: Broadcast[Any]
    session: str
    preparing: bool


class SitePool:
    def __init__(self, link: Link, deadline: float, log: AuditLog, board: StatusBoard) -> None:
        self.link, self.deadline = AuditedLink(link, log), deadline
        self.log, self.board, self._shown_at = log, board, 0.0
        self.holdings: dict[str, Holdings] = {}  # as each site declared them when it was prepared
        self._preparation: messages.Prepare | None = None
        self._frozen = b""  # weights that go with it, and with no round
        self._prepared: dict[str, str] = {}  # the session that each site was prepared in
        self._pending: dict[str, _Pending] = {}
        self._online: set[str] = set()
        self.dismissed: set[str] = set()
        self._held_back: dict[str, tuple[str, float]] = {}  # the session and time of a bad reply
        self._notice, self._notice_at = "", 0.0

    def prepare_with(self, request: messages.Prepare, frozen: bytes) -> None:
        """From now on, each site gets this request first, and again whenever it has restarted."""
        self._preparation, self._frozen = request, frozen

    def dismiss(self, site: str) -> None:
        self.dismissed.add(site)
        self.link.send({site: messages.Leave().encode()}, b"", 0)

    def online(self) -> set[str]:
        return {site for site, presence in self.link.sites().items() if presence.session}

    def is_complete(self, replies: Replies[T]) -> bool:
        """The usual end: a quorum, and either the deadline or nobody left who is likely to come."""
        late = replies.seconds >= self.deadline
        return replies.has_quorum and (late or not (replies.working or replies.returning))

    def gather(self, broadcast: Broadcast[T], until: Callable[[Replies[T]], bool]) -> Replies[T]:
        replies, started = Replies[T](founders=broadcast.founders), time.monotonic()
        self._held_back, self._notice = {}, ""
        while True:
            present = self._follow_presence()
            self._update_replies(broadcast, replies, present)
            replies.seconds = time.monotonic() - started
            if until(replies):
                break
            self._send(broadcast, replies, present)
            self._note_waiting(broadcast, replies, present)
            if time.monotonic() - self._shown_at > _STATUS_SECONDS:
                self._show_status(broadcast, replies, present)
            for site, outcome in self.link.receive(_TICK_SECONDS).items():
                if pending := self._pending.pop(site, None):
                    self._read_outcome(site, outcome, pending, broadcast, replies)
        if self._notice:
            for site in replies.accepted:
                self.link.notify(site, "")
        return replies

    def _show_status(
        self, broadcast: Broadcast[T], replies: Replies[T], present: dict[str, Presence]
    ) -> None:
        states = {site: "waiting" if site in self._online else "offline" for site in present}
        states |= {site: self._describe(site, broadcast, replies) for site in replies.missing}
        states |= dict.fromkeys(self.dismissed, "has the final model")
        self._shown_at = time.monotonic()
        self.board.change_sites("state", states, stage=broadcast.label)

    def _follow_presence(self) -> dict[str, Presence]:
        present = self.link.sites()
        online = {site for site, presence in present.items() if presence.session}
        for site in sorted(online - self._online):
            note(f"{site} is online.")
        for site in sorted((self._online - online - self.dismissed) & present.keys()):
            note(f"{site} is offline.")
        self._online = online
        return present

    def _update_replies(
        self, broadcast: Broadcast[T], replies: Replies[T], present: dict[str, Presence]
    ) -> None:
        replies.asked = [site for site in broadcast.sites() if site in present]
        replies.needed = broadcast.needed(len(replies.asked))
        replies.accepted = {
            site: replies.accepted[site] for site in replies.asked if site in replies.accepted
        }
        hopeful = {site for site in replies.missing if site not in replies.faults}
        replies.working = {s for s in hopeful & self._online if not self._is_behind(s, broadcast)}
        replies.returning = {
            s for s in hopeful - self._online if present[s].silent_for < GRACE_SECONDS
        }

    def _is_behind(self, site: str, broadcast: Broadcast[T]) -> bool:
        return site in self._pending and self._pending[site].broadcast is not broadcast

    def _send(
        self, broadcast: Broadcast[T], replies: Replies[T], present: dict[str, Presence]
    ) -> None:
        preparations, requests = {}, {}
        for site in replies.missing:
            session = present[site].session
            if session is None or site in self._pending or self._is_held_back(site, session):
                continue
            if self._preparation and self._prepared.get(site) != session:
                preparations[site] = self._preparation.encode()
            else:
                requests[site] = broadcast.request(site).encode()
            self._pending[site] = _Pending(broadcast, session, preparing=site in preparations)
        if preparations:
            self.link.send(preparations, self._frozen, messages.SMALL_REPLY)
        if requests:
            self.link.send(requests, broadcast.tensors, broadcast.reply_limit)

    def _is_held_back(self, site: str, session: str) -> bool:
        """The same request would get the same bad reply, until the site restarts or time passes."""
        then, since = self._held_back.get(site, ("", 0.0))
        return then == session and time.monotonic() - since < self.deadline

    def _read_outcome(
        self,
        site: str,
        outcome: Outcome,
        pending: _Pending,
        broadcast: Broadcast[T],
        replies: Replies[T],
    ) -> None:
        if isinstance(outcome, Lost):
            return
        if pending.broadcast is not broadcast and not pending.preparing:
            self._drop(site, pending.broadcast, "it came after the deadline")
            return
        try:
            if isinstance(outcome, Refused):
                raise BadReplyError(outcome.reason)
            if pending.preparing:
                self.holdings[site] = reply_checks.read_holdings(outcome)
                self._prepared[site] = pending.session
            else:
                replies.accepted[site] = broadcast.read(site, outcome)
            replies.faults.pop(site, None)
        except BadReplyError as fault:
            replies.faults[site] = fault
            self._held_back[site] = (pending.session, time.monotonic())
            self._drop(site, broadcast, str(fault))

    def _drop(self, site: str, broadcast: Broadcast[Any], reason: str) -> None:
        self.log.add("refused", site=site, stage=broadcast.label, reason=reason)
        note(f"{broadcast.label}: dropped the reply of {site}, because {reason}.")
        self.link.notify(site, f"{broadcast.label}: dropped this site's reply, because {reason}.")

    def _note_waiting(
        self, broadcast: Broadcast[T], replies: Replies[T], present: dict[str, Presence]
    ) -> None:
        is_on_course = (
            replies.are_enough({*replies.accepted, *replies.working}) and not replies.returning
        )
        is_usual = bool(replies.working) and is_on_course and replies.seconds < self.deadline
        is_quiet = is_usual if replies.missing else replies.has_quorum
        if is_quiet or replies.seconds < min(_QUIET_SECONDS, self.deadline):
            return
        states = [
            f"{site} ({self._describe(site, broadcast, replies)})" for site in replies.missing
        ]
        whom = some(states, 12) or "more sites to be invited and join"
        answered = f"{len(replies.accepted)} of {len(replies.asked)} have answered"
        count = f" {answered}, and the quorum is {replies.needed}." if replies.needed else ""
        text = f"{broadcast.label}: waiting for {whom}.{count}"
        if text != self._notice or time.monotonic() - self._notice_at > _REMINDER_SECONDS:
            self._notice, self._notice_at = text, time.monotonic()
            note(text)
            for site in replies.accepted:  # one site does not learn another's name
                self.link.notify(site, f"{broadcast.label}: waiting for other sites.{count}")

    def _describe(self, site: str, broadcast: Broadcast[T], replies: Replies[T]) -> str:
        if site not in self._online:
            return "offline"
        if site in replies.faults:
            return "its reply was dropped"
        return "busy with an earlier round" if self._is_behind(site, broadcast) else "working"
