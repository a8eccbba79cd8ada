"""What the gateway's thread and the coordinator's thread both know about each site.

Only the coordinator opens and closes an exchange. Only the gateway moves it from stage to stage.
"""

import asyncio
import time
from dataclasses import dataclass, field
from enum import Enum, auto


class ExchangeStage(Enum):
    SENT = auto()
    FETCHED = auto()
    ANSWERED = auto()
    LOST = auto()
    TOO_LARGE = auto()
    MALFORMED = auto()


@dataclass
class Exchange:
    """A request, and how far its reply has come."""

    request_id: str
    reply_limit: int  # bytes
    stage: ExchangeStage = ExchangeStage.SENT
    reply_id: str = ""
    missing: set[str] = field(default_factory=set)  # the reply's objects that are still to come
    received: int = 0

    @property
    def is_open(self) -> bool:
        return self.stage in {ExchangeStage.SENT, ExchangeStage.FETCHED}


@dataclass
class Connection:
    site: str
    key: str
    node: int  # the SuperLink's number for the site
    session: str | None = None
    heard: float = field(default_factory=time.monotonic)
    exchange: Exchange | None = None
    notice: str = ""
    wrong_version: str | None = None
    has_request: asyncio.Event = field(default_factory=asyncio.Event)

    def exchange_at(self, stage: ExchangeStage) -> Exchange | None:
        exchange = self.exchange
        return exchange if exchange and exchange.stage == stage else None
