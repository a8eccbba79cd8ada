"""The coordinator's end of the network. The routes run on a thread of their own."""

import asyncio
import hashlib
import queue
import secrets
import time
from base64 import b64decode
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from threading import RLock
from urllib.parse import quote

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from muskox.errors import MuskoxError
from muskox.events import note
from muskox.federation.enrolment import credentials
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.transport.https import wire
from muskox.federation.transport.interface import (
    PROTOCOL,
    Lost,
    Outcome,
    Packet,
    Presence,
    check_size,
)

MOST_PER_SECOND = 1000  # requests from one site
_OFFLINE_SECONDS = 5 * wire.HEARTBEAT_SECONDS
_PIECE = 2**18  # so that a slow site holds no copy of the model here


@dataclass
class _Exchange:
    """A request, and as much of its reply as has come."""

    packet: Packet
    digest: str
    reply_limit: int
    name: str = field(default_factory=secrets.token_hex)
    reply: bytearray = field(default_factory=bytearray)


@dataclass
class _Site:
    name: str
    invitation: str
    session: str | None = None
    ended: deque[str | None] = field(default_factory=lambda: deque(maxlen=100))  # sessions
    heard: float = field(default_factory=time.monotonic)
    asked: deque[float] = field(default_factory=lambda: deque(maxlen=MOST_PER_SECOND))
    exchange: _Exchange | None = None
    notice: str = ""
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


Answer = Callable[[_Site, Request], Awaitable[Response]]


class HttpsLink:
    def __init__(self, folder: CoordinatorFolder, loop: asyncio.AbstractEventLoop) -> None:
        self._folder, self._loop, self._challenge = folder, loop, secrets.token_hex()
        self._sites: dict[str, _Site] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._news: queue.SimpleQueue[str] = queue.SimpleQueue()  # each wakes `receive`
        self._offer, self._lock = b"", RLock()
        self._follow_roster()
        answers = self._poll, self._reply, self._heartbeat, self._leave, self._give_offer
        paths = zip(("/poll", "/reply", "/heartbeat", "/leave", "/offer"), answers, strict=True)
        routes = [Route(p, partial(self._respond, answer), methods=["POST"]) for p, answer in paths]
        self.app = Starlette(routes=routes)

    def sites(self) -> dict[str, Presence]:
        silences = {name: time.monotonic() - site.heard for name, site in self._sites.items()}
        return {
            name: Presence(self._sites[name].session if silent < _OFFLINE_SECONDS else None, silent)
            for name, silent in silences.items()
        }

    def send(self, headers: dict[str, bytes], tensors: bytes, reply_limit: int) -> None:
        digest = hashlib.sha256(tensors).hexdigest()
        with self._lock:
            for name, header in headers.items():
                self._outcomes.pop(name, None)
                self._sites[name].exchange = _Exchange(Packet(header, tensors), digest, reply_limit)
                self._loop.call_soon_threadsafe(self._sites[name].has_news.set)

    def receive(self, timeout: float) -> dict[str, Outcome]:
        with suppress(queue.Empty):
            if line := self._news.get(timeout=timeout):
                note(line)
        with self._lock:
            self._follow_roster()
            outcomes, self._outcomes = self._outcomes, {}
        return outcomes

    def offer(self, content: bytes) -> None:
        self._offer = content

    def notify(self, site: str, text: str) -> None:
        if site in self._sites:
            self._sites[site].notice = text

    def end_polls(self) -> None:
        for site in self._sites.values():
            self._loop.call_soon_threadsafe(site.has_news.set)

    def _follow_roster(self) -> None:
        invited = {name: member.invitation for name, member in self._folder.roster().items()}
        for site in [s for s in self._sites.values() if invited.get(s.name) != s.invitation]:
            note(f"{site.name} was revoked, or its invitation has expired.")
            self._end(self._sites.pop(site.name), Lost())
            self._loop.call_soon_threadsafe(site.has_news.set)
        self._sites |= {name: _Site(name, invited[name]) for name in invited.keys() - self._sites}

    def _end(self, site: _Site, outcome: Outcome) -> None:
        if site.exchange:
            site.exchange, self._outcomes[site.name] = None, outcome
            self._news.put("")

    async def _respond(self, route: Answer, request: Request) -> Response:
        notice = {}
        try:
            site = self._admit(request, joins=route != self._give_offer)
            response = await route(site, request)
            notice[wire.NOTICE_HEADER] = quote(site.notice[:300])
        except HTTPException as refusal:
            response = Response(status_code=refusal.status_code)
        except (ValidationError, ClientDisconnect):
            response = Response(status_code=HTTPStatus.BAD_REQUEST)
        except MuskoxError:  # the list of sites cannot be read, or written
            response = Response(status_code=wire.NOT_READY)
        ours = {wire.PROTOCOL_HEADER: str(PROTOCOL), wire.CHALLENGE_HEADER: self._challenge}
        response.headers.update(ours | notice)
        return response

    def _admit(self, request: Request, *, joins: bool) -> _Site:
        """By the headers alone, so that a stranger's body is never read."""
        try:
            text = request.headers["authorization"].removeprefix(wire.SCHEME)
            proof = wire.Proof.model_validate_json(b64decode(text))
        except (KeyError, ValueError):
            raise HTTPException(wire.NOT_INVITED) from None
        if not (found := self._folder.find_member(proof.key, proof.token)):
            raise HTTPException(wire.NOT_INVITED)
        name, member = found
        if member.key not in {None, proof.key}:
            raise HTTPException(wire.USED)
        signed = wire.signed_text(self._challenge, proof.session)
        if not credentials.has_signed(proof.key, signed, proof.signature):
            raise HTTPException(wire.UNSIGNED)
        if not (site := self._sites.get(name)) or site.invitation != member.invitation:
            raise HTTPException(wire.NOT_READY)
        site.asked.append(now := time.monotonic())
        if len(site.asked) == MOST_PER_SECOND and now - site.asked[0] < 1:
            raise HTTPException(wire.TOO_FAST)
        if (theirs := request.headers.get(wire.PROTOCOL_HEADER, "")[:20]) != str(PROTOCOL):
            self._news.put(f"Turned {name} away: it speaks protocol {theirs}, not {PROTOCOL}.")
            raise HTTPException(wire.WRONG_PROTOCOL)
        if joins:
            if member.key is None:
                self._folder.enrol(name, member, proof.key)
            request.state.session = proof.session
            if proof.session != site.session and proof.session not in site.ended:
                self._start_session(site, proof.session)
            _hear(site, request)
        return site

    def _start_session(self, site: _Site, session: str | None) -> None:
        with self._lock:
            site.ended.append(site.session)
            site.session = session
            self._end(site, Lost())
        site.has_news.set()
        self._news.put("")

    async def _poll(self, site: _Site, request: Request) -> Response:
        if (last := _read_part(request)).header:
            await self._reply(site, request)
        site.has_news.clear()
        with self._lock:
            if site.exchange and site.exchange.name == last.request:  # it has given that up
                self._end(site, Lost())
        if not site.exchange:
            with suppress(TimeoutError):
                await asyncio.wait_for(site.has_news.wait(), wire.HOLD_SECONDS)
        if not (exchange := site.exchange) or site.session != request.state.session:
            return Response(status_code=HTTPStatus.NO_CONTENT)
        header, tensors = exchange.packet.header, memoryview(exchange.packet.tensors)
        part = wire.Part(
            request=exchange.name,
            header=len(header),
            tensors=len(tensors),
            digest=exchange.digest,
            held=last.held if last.digest == exchange.digest else 0,
        )

        async def pieces() -> AsyncIterator[bytes | memoryview]:
            yield header
            for at in range(part.held, len(tensors), _PIECE):
                yield tensors[at : at + _PIECE]

        return StreamingResponse(pieces(), headers={wire.PART_HEADER: part.model_dump_json()})

    async def _reply(self, site: _Site, request: Request) -> Response:
        part, exchange, chunk = _read_part(request), site.exchange, bytearray()
        size = part.header + part.tensors
        if not exchange or exchange.name != part.request or part.at > len(exchange.reply):
            raise HTTPException(wire.UNWANTED)
        if size <= exchange.reply_limit:
            async for piece in request.stream():
                _hear(site, request)  # on a slow link, heartbeats queue behind an upload
                chunk += piece
                if len(chunk) > min(wire.CHUNK, size - part.at):
                    raise HTTPException(wire.UNWANTED)
        with self._lock:
            if site.exchange is not exchange:
                raise HTTPException(wire.UNWANTED)
            if refusal := check_size(size, exchange.reply_limit):
                self._end(site, refusal)
                raise HTTPException(wire.UNWANTED)
            exchange.reply[part.at : part.at + len(chunk)] = chunk  # it may come twice
            if len(exchange.reply) == size:
                whole = memoryview(exchange.reply)
                self._end(site, Packet(bytes(whole[: part.header]), bytes(whole[part.header :])))
        return Response()

    async def _heartbeat(self, site: _Site, request: Request) -> Response:
        return Response()

    async def _leave(self, site: _Site, request: Request) -> Response:
        self._start_session(site, None)
        return Response()

    async def _give_offer(self, site: _Site, request: Request) -> Response:
        return Response(self._offer, HTTPStatus.OK if self._offer else wire.NOT_READY)


def _hear(site: _Site, request: Request) -> None:
    if site.session != request.state.session:
        raise HTTPException(wire.REPLACED)
    site.heard = time.monotonic()


def _read_part(request: Request) -> wire.Part:
    return wire.Part.model_validate_json(request.headers.get(wire.PART_HEADER, ""))
