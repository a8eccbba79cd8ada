"""A site's end of the network: a Flower node that outlasts the coordinator's restarts."""

import math
import secrets
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from copy import copy
from datetime import UTC, datetime
from typing import TypeVar
from urllib.parse import unquote

import httpx
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient

from muskox.errors import MuskoxError, first_line
from muskox.events import note
from muskox.federation.enrolment import credentials
from muskox.federation.enrolment.invitation import Invitation
from muskox.federation.transport.flower import wire
from muskox.federation.transport.interface import VERSION, Packet

_RETRY_SECONDS = 1
Response = TypeVar("Response")


class _AbandonedError(Exception):
    """The coordinator no longer wants this exchange. If it needs the work, it will ask again."""


class _OutOfPatienceError(Exception):
    pass


class Node:
    def __init__(self, invitation: Invitation) -> None:
        self._invitation, self._signer = invitation, _Signer(invitation.key)
        trusted = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusted.minimum_version = ssl.TLSVersion.TLSv1_3
        trusted.load_verify_locations(cadata=invitation.certificate)
        trusted.check_hostname = False  # the one certificate that is trusted is the identity
        self._url, self._patience = f"https://{invitation.address}", math.inf
        self._client = FleetHttpClient(self._url, interceptors=[self._signer], verify=trusted)
        self._client._client.follow_redirects = False  # a site talks to this one address
        self._node: node_pb2.Node | None = None
        self._announced: node_pb2.Node | None = None
        self._request: message_pb2.Metadata | None = None
        self._held: dict[str, bytes] = {}
        self._unreachable = False
        self._closed = threading.Event()
        threading.Thread(
            target=copy_context().run, args=[self._send_heartbeats], daemon=True
        ).start()

    def receive(self, patience: float = math.inf) -> Packet | None:
        """The next request. None where the coordinator was out of reach for `patience` seconds."""
        self._patience = patience
        try:
            while True:
                try:
                    if packet := self._fetch(self._node or self._call(self._activate)):
                        return packet
                except _AbandonedError:
                    time.sleep(_RETRY_SECONDS / 5)
        except _OutOfPatienceError:
            return None
        finally:
            self._patience = math.inf

    def offer(self, patience: float) -> bytes | None:
        """The run that is on offer. Asking for them does not join."""

        def ask() -> bytes:
            request = self._client._client.build_request("POST", self._url + wire.OFFER_ROUTE)
            response = self._signer.exchange(request, lambda: self._client._client.send(request))
            content = response.raise_for_status().content
            return bytes(message_pb2.PullObjectResponse.FromString(content).object_content)

        self._patience = patience
        with suppress(_OutOfPatienceError):
            return self._call(ask)
        return None

    def reply(self, packet: Packet) -> None:
        with suppress(_AbandonedError), wire.hashing_once():
            if self._node and self._request:
                self._upload(self._node, _reply_to(self._request, packet))

    def close(self) -> None:
        self._closed.set()
        node, self._node = self._node, None
        if node and not self._unreachable:
            with suppress(httpx.HTTPError, MuskoxError):
                self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node.node_id))
        self._client.close()

    def _activate(self) -> node_pb2.Node:
        request = fleet_pb2.ActivateNodeRequest()  # the signature says who asks
        self._node = node = node_pb2.Node(node_id=self._client.ActivateNode(request).node_id)
        self._note_connected()
        return node

    def _fetch(self, node: node_pb2.Node) -> Packet | None:
        found = self._call(self._client.PullMessages, fleet_pb2.PullMessagesRequest(node=node))
        if not found.messages_list:
            return None
        self._request = found.messages_list[0].metadata
        # Objects are named by their hash. The model that was just scored is the next to be trained.
        wanted = wire.record_ids(found.message_object_trees[0])
        self._held = {name: self._held.get(name) or self._download(node, name) for name in wanted}
        return wire.packet(self._held.values())

    def _download(self, node: node_pb2.Node, name: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=node, object_id=name)
        return self._call(self._client.PullObject, request).object_content

    def _upload(self, node: node_pb2.Node, reply: wire.FlowerMessage) -> None:
        request = fleet_pb2.PushMessagesRequest(
            node=node, messages_list=[reply.envelope], message_object_trees=[reply.tree]
        )
        for name in self._call(self._client.PushMessages, request).objects_to_push:
            part = message_pb2.PushObjectRequest(node=node, object_id=name)
            part.object_content = reply.objects[name].deflate()
            self._call(self._client.PushObject, part)

    def _call(self, route: Callable[..., Response], *request: object) -> Response:
        started = time.monotonic()
        while True:
            try:
                response = route(*request)
                self._note_connected()
                return response
            except httpx.HTTPStatusError as error:
                self._handle_status(error.response.status_code)
            except httpx.TransportError as error:
                self._note_unreachable(error)
            if time.monotonic() - started > self._patience:
                raise _OutOfPatienceError
            time.sleep(_RETRY_SECONDS)

    def _handle_status(self, status: int) -> None:
        """Returns where the same request is worth another try."""
        site = self._invitation.site
        if status == wire.NOT_INVITED:
            if (end := self._invitation.expires) and end.timestamp() < time.time():
                raise MuskoxError(
                    f"The invitation of {site} expired on {end:%Y-%m-%d at %H:%M} UTC. Ask the "
                    "coordinator for a new one."
                )
            raise MuskoxError(
                f"The coordinator has revoked the invitation of {site}. Ask it for a new one."
            )
        if status == wire.REPLACED:
            raise MuskoxError(
                f"Another process has joined as {site}, and takes this one's place. Each site "
                "needs an invitation of its own."
            )
        if status == wire.FORGOTTEN:
            self._node = None
        if status in {wire.FORGOTTEN, wire.UNWANTED}:
            raise _AbandonedError

    def _note_connected(self) -> None:
        if self._unreachable or self._announced != self._node:
            self._unreachable, self._announced = False, self._node
            note(f"Connected to the coordinator at {self._invitation.address}.")

    def _note_unreachable(self, error: httpx.TransportError) -> None:
        address = self._invitation.address
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise MuskoxError(
                f"The server at {address} is not the coordinator that wrote this invitation. "
                "Check the address in the invitation, or ask for a new one."
            )
        if not self._unreachable:
            reason = first_line(error).rpartition("] ")[2]  # without "[Errno 111]"
            note(f"Cannot reach the coordinator at {address} ({reason}). Waiting.")
        self._unreachable = True

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(wire.HEARTBEAT_SECONDS):
            # The main thread meets the same trouble, and acts on it.
            with suppress(httpx.HTTPError, MuskoxError, RuntimeError):
                if node := self._node:
                    self._send_heartbeat(node)

    def _send_heartbeat(self, node: node_pb2.Node) -> None:
        try:
            self._client.SendNodeHeartbeat(heartbeat_pb2.SendNodeHeartbeatRequest(node=node))
        except httpx.HTTPStatusError as error:
            # A restarted coordinator must not take a site for absent while it ends a long round.
            if error.response.status_code == wire.FORGOTTEN and not self._closed.is_set():
                self._activate()


class _Signer:
    """Signs each request, and reads the gateway's headers in each answer.

    It signs by the coordinator's clock, since a signature may be only 5 s early.
    """

    def __init__(self, key: credentials.Key) -> None:
        self._key, self._session = key, secrets.token_hex(16)
        self._public = b64encode(credentials.public_text(key).encode()).decode()
        self._offset = 0.0
        self._notice = ""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        return self.exchange(context.request, lambda: call_next(context))

    def exchange(
        self, request: httpx.Request, send: Callable[[], httpx.Response]
    ) -> httpx.Response:
        stamp = datetime.fromtimestamp(time.time() + self._offset, UTC).isoformat()
        signature = b64encode(self._key.sign(stamp.encode(), wire.SIGNING)).decode()
        headers = request.headers
        headers.update(
            dict(zip(wire.SIGNED_HEADERS, (self._public, signature, stamp), strict=True))
        )
        headers.update({wire.VERSION_HEADER: VERSION, wire.SESSION_HEADER: self._session})
        _allow_for_size(request)
        response = send()
        if (theirs := response.headers.get(wire.VERSION_HEADER, VERSION)) != VERSION:
            raise MuskoxError(
                f"The coordinator runs {theirs}, and this site runs {VERSION}. Install the same "
                "versions on both."
            )
        if response.status_code == wire.WRONG_CLOCK:
            self._offset = float(response.headers[wire.CLOCK_HEADER]) - time.time()
        shown, self._notice = self._notice, response.headers.get(wire.NOTICE_HEADER, self._notice)
        if self._notice not in {shown, ""}:
            note(f"Coordinator: {unquote(self._notice)}")
        return response


def _allow_for_size(request: httpx.Request) -> None:
    """A TLS socket's timeout covers the whole of one write, however well that is going.

    Reading gets as long, since a write returns while megabytes still wait in the system's buffers.
    """
    allowance = wire.CHUNK_SECONDS * len(request.content) / wire.CHUNK
    for step in ("write", "read"):
        request.extensions["timeout"][step] += allowance


def _reply_to(request: message_pb2.Metadata, packet: Packet) -> wire.FlowerMessage:
    """It keeps the request's times, so that this site's clock does not matter."""
    metadata = copy(request)
    metadata.src_node_id, metadata.dst_node_id = request.dst_node_id, request.src_node_id
    metadata.reply_to_message_id = request.message_id
    return wire.flower_message(metadata, wire.records(packet.header, packet.tensors))
