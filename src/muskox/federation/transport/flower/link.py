"""The coordinator's end of the network: a SuperLink in this process, behind the gateway."""

import asyncio
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from muskox.errors import MuskoxError
from muskox.events import note
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.transport.flower import wire
from muskox.federation.transport.flower.connections import Connection, Exchange, ExchangeStage
from muskox.federation.transport.flower.gateway import Gateway
from muskox.federation.transport.flower.superlink import SuperLink
from muskox.federation.transport.interface import VERSION, Lost, Outcome, Presence, Refused

_OFFLINE_SECONDS = 5 * wire.HEARTBEAT_SECONDS
_UNREADABLE = Refused("it is not a muskox reply")


@contextmanager
def open_link(folder: CoordinatorFolder) -> Iterator["FlowerLink"]:
    _check_certificate(folder)
    superlink = SuperLink()
    gateway = Gateway(folder, superlink)
    with _listener(folder) as listener, _serving(gateway, listener, folder):
        yield FlowerLink(folder, gateway, superlink)


class FlowerLink:
    def __init__(self, folder: CoordinatorFolder, gateway: Gateway, superlink: SuperLink) -> None:
        self._folder, self._gateway, self._superlink = folder, gateway, superlink
        self._follow_roster()

    def sites(self) -> dict[str, Presence]:
        found, now = {}, time.monotonic()
        for site, connection in self._gateway.connections.items():
            silent_for = now - connection.heard
            is_online = silent_for < _OFFLINE_SECONDS
            found[site] = Presence(connection.session if is_online else None, silent_for)
        return found

    def send(self, headers: dict[str, bytes], tensors: bytes, reply_limit: int) -> None:
        shared = wire.records(b"", tensors)
        with wire.hashing_once():
            for site, header in headers.items():
                connection = self._gateway.connections[site]
                parts = wire.records(header, b"") + shared
                message = wire.flower_message(self._superlink.addressed_to(connection.node), parts)
                self._close_exchange(connection)
                self._superlink.store(message)
                self._superlink.post(message)
                connection.exchange = Exchange(message.tree.object_id, reply_limit)
                self._gateway.wake(connection)

    def receive(self, timeout: float) -> dict[str, Outcome]:
        self._gateway.changed.wait(timeout)
        self._gateway.changed.clear()
        outcomes: dict[str, Outcome] = dict.fromkeys(self._follow_roster(), Lost())
        for connection in self._gateway.connections.values():
            _report_version(connection)
            if connection.exchange and not connection.exchange.is_open:
                outcomes[connection.site] = self._outcome(connection.exchange)
                self._close_exchange(connection)
        return outcomes

    def offer(self, content: bytes) -> None:
        self._gateway.offer = content

    def notify(self, site: str, text: str) -> None:
        if connection := self._gateway.connections.get(site):
            connection.notice = text

    def _outcome(self, exchange: Exchange) -> Outcome:
        if exchange.stage == ExchangeStage.LOST:
            return Lost()
        if exchange.stage != ExchangeStage.ANSWERED:
            return (
                _too_large(exchange) if exchange.stage == ExchangeStage.TOO_LARGE else _UNREADABLE
            )
        try:
            reply = wire.packet(self._superlink.records(exchange.reply_id))
        except Exception:  # Flower's decoders raise all sorts on content that they did not encode
            return _UNREADABLE
        fits = len(reply.header) + len(reply.tensors) <= exchange.reply_limit
        return reply if fits else _too_large(exchange)

    def _close_exchange(self, connection: Connection) -> None:
        with self._gateway.lock:
            if connection.exchange:
                self._superlink.discard(
                    connection.exchange.request_id, connection.exchange.reply_id
                )
            connection.exchange = None

    def _follow_roster(self) -> list[str]:
        """Returns the sites that have been revoked."""
        roster, connections = self._folder.roster(), self._gateway.connections
        revoked = [
            site for site, connection in connections.items() if roster.get(site) != connection.key
        ]
        for connection in map(connections.pop, revoked):
            note(f"{connection.site} was revoked, or its invitation has expired.")
            self._close_exchange(connection)
            self._gateway.wake(connection)
        for site in roster.keys() - connections.keys():
            connections[site] = Connection(
                site, roster[site], self._superlink.register(roster[site])
            )
        return revoked


def _too_large(exchange: Exchange) -> Refused:
    return Refused(f"it is larger than the {exchange.reply_limit:,} bytes that it could need")


def _report_version(connection: Connection) -> None:
    if version := connection.wrong_version:
        connection.wrong_version = None
        note(
            f"Turned {connection.site} away: it runs {version}, and the coordinator runs {VERSION}."
        )


def _check_certificate(folder: CoordinatorFolder) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(folder.certificate, folder.key)
    except OSError as error:
        raise MuskoxError(
            f"Cannot use {folder.certificate} with {folder.key}: {error.strerror}. Restore them "
            "from a copy, or start again with `muskox federation init`."
        ) from None


def _listener(folder: CoordinatorFolder) -> socket.socket:
    where = folder.listen
    try:
        family = socket.AF_INET6 if ":" in where.host else socket.AF_INET
        listener = socket.create_server(
            (where.host, where.port), family=family, dualstack_ipv6=where.host == "::"
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise MuskoxError(
            f"Cannot listen on {where}: {reason}. Stop the other `serve`, if there is one, or "
            f"change `listen` in {folder.config}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
    return listener


@contextmanager
def _serving(
    gateway: Gateway, listener: socket.socket, folder: CoordinatorFolder
) -> Iterator[None]:
    server = uvicorn.Server(
        uvicorn.Config(
            gateway,
            ssl_certfile=folder.certificate,
            ssl_keyfile=folder.key,
            interface="asgi3",
            http="h11",  # which limits the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=wire.CHUNK_SECONDS,  # it counts while an answer is still leaving
            timeout_graceful_shutdown=1,
        )
    )
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        for connection in gateway.connections.values():
            gateway.wake(connection)
        thread.join(5)
