"""The coordinator's end, in the ServerApp.

Every reply says which site runs on its node, and in which session. An empty message asks only that.
"""

import time
from dataclasses import dataclass, field

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from muskox.errors import MuskoxError
from muskox.events import note
from muskox.federation.enrolment.addresses import site_name
from muskox.federation.transport.flower import content
from muskox.federation.transport.interface import (
    PROTOCOL,
    Lost,
    Outcome,
    Packet,
    Presence,
    check_size,
)

_PROBE_SECONDS = 60


@dataclass
class _Node:
    number: int
    site: str = ""
    session: str | None = None
    heard: float = field(default_factory=time.monotonic)
    unanswered: list[str] = field(default_factory=list)  # messages, which it takes in order
    sent_at: float = 0.0
    request: str | None = None  # the one among those that is not empty
    reply_limit: int = 0
    notice: str = ""
    trouble: str = ""

    @property
    def is_unknown(self) -> bool:
        return bool(self.unanswered) and not (self.site or self.trouble)


class GridLink:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._nodes: dict[int, _Node] = {}  # those that are connected
        self._sites: dict[str, _Node] = {}
        self._outcomes: dict[str, Outcome] = {}

    def wait_for_sites(self, count: int, deadline: float) -> None:
        """Until there are so many, and each other node has said what it is or run out of time."""
        note(f"Asking the SuperNodes for their sites, and waiting for {count} or more.")
        limit = time.monotonic() + deadline
        while len(self._sites) < count or (
            time.monotonic() < limit and any(node.is_unknown for node in self._nodes.values())
        ):
            self.receive(1)

    def sites(self) -> dict[str, Presence]:
        now = time.monotonic()
        return {
            name: Presence(node.session, now - node.heard) for name, node in self._sites.items()
        }

    def send(self, headers: dict[str, bytes], tensors: bytes, reply_limit: int) -> None:
        for name, header in headers.items():
            node = self._sites[name]
            node.request, node.reply_limit = self._push(node, Packet(header, tensors)), reply_limit
            if not node.request:
                self._outcomes[name] = Lost()

    def receive(self, timeout: float) -> dict[str, Outcome]:
        self._follow_nodes()
        asked = {name: node for node in self._nodes.values() for name in node.unanswered}
        replies = self._grid.pull_messages(list(asked)) if asked else []
        by_request = {reply.metadata.reply_to_message_id: reply for reply in replies}
        for name in filter(by_request.__contains__, asked):
            self._read(asked[name], name, by_request[name])
        outcomes, self._outcomes = self._outcomes, {}
        time.sleep(0 if outcomes else timeout)
        return outcomes

    def offer(self, content: bytes) -> None:
        """A SuperNode cannot ask."""

    def notify(self, site: str, text: str) -> None:
        if site in self._sites:
            self._sites[site].notice = text

    def _push(self, node: _Node, packet: Packet) -> str | None:
        records = content.pack(packet, session=node.session or "", notice=node.notice)
        sent = self._grid.push_messages([Message(records, node.number, MessageType.QUERY)])
        node.notice, node.sent_at, name = "", time.monotonic(), next(iter(sent), None)
        node.unanswered += [name] if name else []
        return name

    def _follow_nodes(self) -> None:
        connected, now = set(self._grid.get_node_ids()), time.monotonic()
        for number in self._nodes.keys() - connected:
            node = self._nodes.pop(number)
            node.session = None
            self._end(node, Lost())
        for number in connected - self._nodes.keys():
            self._nodes[number] = _Node(number)
            self._push(self._nodes[number], content.NOTHING)
        for node in self._nodes.values():
            node.heard = now if node.session else node.heard
            # A node that restarts unseen forgets its message. Its answer to a later one shows that.
            is_due = now - node.sent_at > _PROBE_SECONDS * max(1, len(node.unanswered)) ** 3
            if is_due and (node.unanswered or not node.session):
                self._push(node, content.NOTHING)

    def _read(self, node: _Node, name: str, reply: Message) -> None:
        del node.unanswered[: node.unanswered.index(name) + 1]
        # An error's text is not read: it may name the site's files.
        packet, about = (
            (content.NOTHING, {}) if reply.has_error() else content.unpack(reply.content)
        )
        if node.request not in node.unanswered:
            is_answer = name == node.request and packet.header
            size = len(packet.header) + len(packet.tensors)
            self._end(node, (check_size(size, node.reply_limit) or packet) if is_answer else Lost())
        try:
            node.site, node.session = self._identify(node, about)
            self._sites[node.site], node.trouble = node, ""
        except MuskoxError as error:
            if str(error) != node.trouble and (about.get("session") or not node.site):
                note(f"SuperNode {node.number} is left out. {error}")
            node.session, node.trouble = None, str(error)

    def _identify(self, node: _Node, about: dict[str, str]) -> tuple[str, str]:
        if (theirs := about.get("protocol", str(PROTOCOL))) != str(PROTOCOL):
            raise MuskoxError(f"Its muskox speaks protocol {theirs}, not {PROTOCOL}.")
        if not about.get("session"):
            raise MuskoxError("No site runs on it, and its own log says why.")
        if node.site not in {"", site := site_name(about.get("site", ""))}:
            raise MuskoxError(f"It was {node.site}, and now says that it is {site}.")
        if (holder := self._sites.get(site, node)) is not node and holder.session:
            raise MuskoxError(f"SuperNode {holder.number} is {site} already.")
        return site, about["session"]

    def _end(self, node: _Node, outcome: Outcome) -> None:
        if node.request:
            node.request, self._outcomes[node.site] = None, outcome
