"""Packets as the content of Flower's messages, and what the front and a site say to each other."""

import math
from http import HTTPStatus

from flwr.app import ConfigRecord, RecordDict

from muskox.federation.packets import Packet

CHUNK = 2**22
HEARTBEAT_SECONDS = 2

VERSION_HEADER = "muskox-version"
SESSION_HEADER = "muskox-session"
CLOCK_HEADER = "muskox-clock"
NOTICE_HEADER = "muskox-notice"

NOT_INVITED = HTTPStatus.FORBIDDEN
REPLACED = HTTPStatus.CONFLICT
FORGOTTEN = HTTPStatus.GONE  # the SuperLink is a new one
UNWANTED = HTTPStatus.UNPROCESSABLE_ENTITY
WRONG_CLOCK = HTTPStatus.TOO_EARLY
WRONG_VERSION = HTTPStatus.UPGRADE_REQUIRED
NOT_READY = HTTPStatus.SERVICE_UNAVAILABLE


def chunks(tensors: bytes) -> list[ConfigRecord]:
    """Flower makes a request for each record, so a record for each tensor would be slow."""
    return [_record(tensors[at : at + CHUNK]) for at in range(0, len(tensors), CHUNK)]


def content(header: bytes, tensors: list[ConfigRecord]) -> RecordDict:
    return RecordDict({str(at): record for at, record in enumerate([_record(header), *tensors])})


def packet(records: RecordDict, limit: float = math.inf) -> Packet:
    """Raises OverflowError past the limit, and ValueError for what `content` did not make."""
    named = {name: record.get("data") for name, record in records.config_records.items()}
    parts = [named.get(str(at)) for at in range(len(records))]
    found = [part for part in parts if isinstance(part, bytes)]
    if not parts or len(found) < len(parts):
        raise ValueError("not a packet")
    # Many names can point to one record, so the size on the wire does not bound this.
    if sum(map(len, found)) > limit:
        raise OverflowError
    return Packet(found[0], b"".join(found[1:]))


def _record(data: bytes) -> ConfigRecord:
    return ConfigRecord({"data": data})
