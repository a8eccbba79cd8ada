"""The coordinator's one port. Invited sites get seven of Flower's fleet routes, and the offer.

Flower's own routes would let a node upload without limit, and give requests to other nodes. They
would also shut a restarted site out for a minute, and lose the last reply of one that has left.

A poll is held until there is a request, and each step is reported to the coordinator's thread, so
neither side sleeps between polls.
"""

import asyncio
import threading
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from urllib.parse import quote

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from flwr.proto import fleet_pb2, message_pb2
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from muskox.errors import MuskoxError
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.transport.flower import wire
from muskox.federation.transport.flower.connections import Connection, Exchange, ExchangeStage
from muskox.federation.transport.flower.superlink import SuperLink
from muskox.federation.transport.interface import VERSION

_PREFIX = "/v1/fleet/"
_HOLD_SECONDS = 10
_SMALL_BODY = 2**18
_LEAST_AGE, _MOST_AGE = -5, 300  # of a signature, in seconds


class _TurnedAwayError(Exception):
    def __init__(self, status: HTTPStatus = wire.UNWANTED) -> None:
        self.status = status


class Gateway:
    """An ASGI application."""

    def __init__(self, folder: CoordinatorFolder, superlink: SuperLink) -> None:
        self.connections: dict[str, Connection] = {}
        self.offer = b""
        self.changed = threading.Event()
        self.lock = threading.Lock()  # keeps each exchange in step with the SuperLink's messages
        self._folder, self._superlink = folder, superlink
        self._loop: asyncio.AbstractEventLoop | None = None
        self._routes: dict[str, Callable[[Connection, bytes], Message | None]] = {
            "activate-node": lambda connection, _: fleet_pb2.ActivateNodeResponse(
                node_id=connection.node
            ),
            "deactivate-node": lambda connection, _: self._start_session(connection, None),
            "send-node-heartbeat": lambda connection, _: None,  # any request is a sign of life
            "pull-messages": self._hand_out,
            "pull-object": self._give_object,
            "push-messages": self._begin_reply,
            "push-object": self._continue_reply,
        }

    def wake(self, connection: Connection) -> None:
        """Ends the site's held poll. It is called from the coordinator's thread."""
        if self._loop:
            self._loop.call_soon_threadsafe(connection.has_request.set)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop = asyncio.get_running_loop()
        headers: dict[str, str] = {}
        try:
            answer = await self._answer(Request(scope, receive), headers)
            content = answer.SerializeToString() if answer else b""
            response = Response(content, media_type="application/protobuf")
        except _TurnedAwayError as refusal:
            response = Response(status_code=refusal.status)
        except (DecodeError, ClientDisconnect):
            response = Response(status_code=HTTPStatus.BAD_REQUEST)
        except MuskoxError:  # the list of sites cannot be read
            response = Response(status_code=wire.NOT_READY)
        response.headers.update(headers | {wire.CLOCK_HEADER: str(time.time())})
        await response(scope, receive, send)

    async def _answer(self, request: Request, headers: dict[str, str]) -> Message | None:
        """It admits by the headers alone, so that a stranger's body is never read."""
        route = request.scope["path"].removeprefix(_PREFIX)
        is_offer = request.scope["path"] == wire.OFFER_ROUTE
        if request.method != "POST" or not (is_offer or route in self._routes):
            raise _TurnedAwayError(HTTPStatus.NOT_FOUND)
        connection, session = self._signer(request), request.headers.get(wire.SESSION_HEADER, "")
        headers[wire.VERSION_HEADER] = VERSION
        if (version := request.headers.get(wire.VERSION_HEADER, "other software")) != VERSION:
            connection.wrong_version = version[:80]
            self.changed.set()
            raise _TurnedAwayError(wire.WRONG_VERSION)
        if is_offer:  # it starts no session, so it does not displace a site that has joined
            if not self.offer:
                raise _TurnedAwayError(wire.NOT_READY)
            return message_pb2.PullObjectResponse(object_content=self.offer)
        if route == "activate-node":
            self._start_session(connection, session)
        _require_session(connection, session)
        body = await self._body(
            request, connection, _due(connection) if route == "push-object" else None
        )
        if route == "pull-messages":
            await self._wait_for_request(connection)
        _require_session(connection, session)  # another process may have joined in the meantime
        with self.lock:
            answer = self._routes[route](connection, body)
        headers[wire.NOTICE_HEADER] = quote(connection.notice)
        return answer

    def _signer(self, request: Request) -> Connection:
        roster = self._folder.roster()  # each time, so that revoking takes effect at once
        try:
            key, signature, stamp = (request.headers[name] for name in wire.SIGNED_HEADERS)
            key = b64decode(key).decode()
            (site,) = (name for name, known in roster.items() if known == key)
            public = load_pem_public_key(key.encode())
            if not isinstance(public, ec.EllipticCurvePublicKey):
                raise InvalidSignature
            public.verify(b64decode(signature), stamp.encode(), wire.SIGNING)
            age = time.time() - datetime.fromisoformat(stamp).timestamp()
        except (KeyError, ValueError, InvalidSignature):
            raise _TurnedAwayError(wire.NOT_INVITED) from None
        if not _LEAST_AGE < age < _MOST_AGE:
            raise _TurnedAwayError(wire.WRONG_CLOCK)
        if (connection := self.connections.get(site)) is None or connection.key != key:
            raise _TurnedAwayError(wire.NOT_READY)
        return connection

    async def _body(
        self, request: Request, connection: Connection, upload: Exchange | None
    ) -> bytes:
        limit = _SMALL_BODY + (min(wire.CHUNK, upload.reply_limit) if upload else 0)
        body = bytearray()
        async for part in request.stream():  # which has at least one part
            connection.heard = time.monotonic()  # on a slow link, heartbeats queue behind an upload
            body += part
            if len(body) > limit:
                raise self._end(upload, ExchangeStage.TOO_LARGE)
        return bytes(body)

    def _start_session(self, connection: Connection, session: str | None) -> None:
        if session != connection.session:
            self._end(connection.exchange, ExchangeStage.LOST)
        connection.session, connection.heard = session, time.monotonic()
        connection.has_request.set()
        self.changed.set()

    async def _wait_for_request(self, connection: Connection) -> None:
        # A site that asks for more has given up on the request that it holds.
        self._end(connection.exchange_at(ExchangeStage.FETCHED), ExchangeStage.LOST)
        connection.has_request.clear()
        if not connection.exchange_at(ExchangeStage.SENT):
            with suppress(TimeoutError):
                await asyncio.wait_for(connection.has_request.wait(), _HOLD_SECONDS)

    def _hand_out(self, connection: Connection, body: bytes) -> Message | None:
        if not (exchange := connection.exchange_at(ExchangeStage.SENT)):
            return None
        exchange.stage = ExchangeStage.FETCHED
        return self._superlink.hand_out(connection.node)

    def _give_object(self, connection: Connection, body: bytes) -> Message:
        name = message_pb2.PullObjectRequest.FromString(body).object_id
        if not (content := self._superlink.objects.get(name)):
            raise _TurnedAwayError
        return message_pb2.PullObjectResponse(
            object_found=True, object_available=True, object_content=content
        )

    def _begin_reply(self, connection: Connection, body: bytes) -> Message:
        exchange, request = _due(connection), fleet_pb2.PushMessagesRequest.FromString(body)
        if not _is_reply(request, exchange, connection):
            raise self._end(exchange, ExchangeStage.MALFORMED)
        (tree,) = request.message_object_trees
        if len(tree.children[0].children) > 1 + exchange.reply_limit // wire.CHUNK:
            raise self._end(exchange, ExchangeStage.TOO_LARGE)
        exchange.reply_id = tree.object_id
        try:
            exchange.missing = set(self._superlink.expect(request.messages_list[0], tree))
        except Exception:  # Flower's decoders raise all sorts on content that they did not encode
            raise self._end(exchange, ExchangeStage.MALFORMED) from None
        return fleet_pb2.PushMessagesResponse(objects_to_push=exchange.missing)

    def _continue_reply(self, connection: Connection, body: bytes) -> Message:
        exchange, request = _due(connection), message_pb2.PushObjectRequest.FromString(body)
        if request.object_id not in exchange.missing:
            raise _TurnedAwayError
        if exchange.received + len(body) > exchange.reply_limit + _SMALL_BODY:
            raise self._end(exchange, ExchangeStage.TOO_LARGE)
        try:
            self._superlink.objects.put(request.object_id, request.object_content)
        except Exception:  # it does not match its hash, or is no object of Flower's
            raise self._end(exchange, ExchangeStage.MALFORMED) from None
        exchange.received += len(body)
        exchange.missing.remove(request.object_id)
        if not exchange.missing:
            self._end(exchange, ExchangeStage.ANSWERED)
        return message_pb2.PushObjectResponse(stored=True)

    def _end(self, exchange: Exchange | None, stage: ExchangeStage) -> _TurnedAwayError:
        if exchange and exchange.is_open:
            exchange.stage = stage
            self.changed.set()
        return _TurnedAwayError()


def _require_session(connection: Connection, session: str) -> None:
    if connection.session != session:
        raise _TurnedAwayError(wire.FORGOTTEN if connection.session is None else wire.REPLACED)


def _due(connection: Connection) -> Exchange:
    if not (exchange := connection.exchange_at(ExchangeStage.FETCHED)):
        raise _TurnedAwayError
    return exchange


def _is_reply(
    request: fleet_pb2.PushMessagesRequest, exchange: Exchange, connection: Connection
) -> bool:
    """One message from this site, to this request, that holds one flat set of records."""
    if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
        return False
    sent, tree = request.messages_list[0].metadata, request.message_object_trees[0]
    return (
        (sent.reply_to_message_id, sent.src_node_id) == (exchange.request_id, connection.node)
        and sent.message_id == tree.object_id
        and exchange.reply_id in {"", tree.object_id}
        and len(tree.children) == 1
        and not any(record.children for record in tree.children[0].children)
    )
