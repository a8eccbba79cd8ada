"""Packets as the content of Flower's messages, and the gateway's headers and statuses."""

from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, RecordDict
from flwr.common import serde
from flwr.proto import message_pb2
from flwr.supercore.inflatable import inflatable_object

from muskox.federation.transport.interface import Packet

CHUNK = 2**22
OFFER_ROUTE = "/v1/fleet/muskox-offer"
HEARTBEAT_SECONDS = 2
CHUNK_SECONDS = 256  # that a chunk may take to cross, which allows for 0.13 Mbit/s
SIGNING = ec.ECDSA(hashes.SHA256())

# As every release names them, so that a site of another version can be told that it is.
SIGNED_HEADERS = ("flwr-public-key", "flwr-signature", "flwr-timestamp")
VERSION_HEADER = "muskox-version"
SESSION_HEADER = "muskox-session"
CLOCK_HEADER = "muskox-clock"
NOTICE_HEADER = "muskox-notice"

NOT_INVITED = HTTPStatus.FORBIDDEN
REPLACED = HTTPStatus.CONFLICT
FORGOTTEN = HTTPStatus.GONE  # the coordinator has restarted
UNWANTED = HTTPStatus.UNPROCESSABLE_ENTITY
WRONG_CLOCK = HTTPStatus.TOO_EARLY
WRONG_VERSION = HTTPStatus.UPGRADE_REQUIRED
NOT_READY = HTTPStatus.SERVICE_UNAVAILABLE

# Outside it, Flower hashes a whole record each time that it needs the record's name.
hashing_once = inflatable_object.no_object_id_recompute


@dataclass(frozen=True)
class FlowerMessage:
    """A message as it travels: an empty envelope, then its objects, which are named by hash."""

    envelope: message_pb2.Message
    tree: message_pb2.ObjectTree
    objects: dict[str, inflatable_object.InflatableObject]


def records(header: bytes, tensors: bytes) -> list[ConfigRecord]:
    """Flower makes a request for each record, so there are as few as can be."""
    return [
        ConfigRecord({"at": at, "header": b"" if at else header, "data": tensors[at : at + CHUNK]})
        for at in range(0, max(len(tensors), bool(header)), CHUNK)
    ]


def flower_message(metadata: message_pb2.Metadata, parts: list[ConfigRecord]) -> FlowerMessage:
    envelope = message_pb2.Message(metadata=metadata)
    envelope.content.SetInParent()
    message = serde.message_from_proto(envelope)
    message.content = RecordDict({str(position): part for position, part in enumerate(parts)})
    tree = inflatable_object.get_object_tree(message)
    envelope.metadata.message_id = tree.object_id
    return FlowerMessage(envelope, tree, inflatable_object.get_all_nested_objects(message))


def record_ids(message: message_pb2.ObjectTree) -> list[str]:
    """Each record says where it belongs, which saves fetching the two objects above them."""
    return [record.object_id for content in message.children for record in content.children]


def packet(contents: Iterable[bytes]) -> Packet:
    """From the deflated records. It may raise anything for what `records` did not make."""
    parts: list[Any] = [ConfigRecord.inflate(each) for each in contents]
    parts.sort(key=lambda part: part["at"])
    return Packet(*(b"".join(part[field] for part in parts) for field in ("header", "data")))
