"""What crosses the network, and what the coordinator knows of the other end."""

from dataclasses import dataclass
from typing import Protocol

PROTOCOL = 7  # of the messages and their transport. Any two versions that share it work together


@dataclass(frozen=True)
class Packet:
    header: bytes  # JSON
    tensors: bytes = b""  # safetensors


@dataclass(frozen=True)
class Lost:
    """The request never reached its site, or the site has since restarted."""


@dataclass(frozen=True)
class Refused:
    """The reply was turned away before it was read."""

    reason: str


Outcome = Packet | Lost | Refused


def check_size(size: int, limit: int) -> Refused | None:
    reason = f"it is larger than the {limit:,} bytes that it could need"
    return Refused(reason) if size > limit else None


@dataclass(frozen=True)
class Presence:
    session: str | None  # differs each time the site's process starts; None while it is offline
    silent_for: float  # seconds


class Link(Protocol):
    """The coordinator's end. A site has at most one request open, and each gets one outcome."""

    def sites(self) -> dict[str, Presence]:
        """The sites that are invited now."""

    def send(self, headers: dict[str, bytes], tensors: bytes, reply_limit: int) -> None: ...

    def receive(self, timeout: float) -> dict[str, Outcome]: ...

    def offer(self, content: bytes) -> None:
        """What an invited site is given if it asks, without joining."""

    def notify(self, site: str, text: str) -> None:
        """Has the site show this line, for as long as it stands."""


class SiteEnd(Protocol):
    def receive(self, patience: float, reply: Packet | None) -> Packet | None:
        """Sends the reply to the last request, and gives the next one.

        None where the coordinator was then out of reach for `patience` seconds.
        """

    def reply(self, packet: Packet) -> None:
        """A site's last words."""

    def close(self) -> None: ...
