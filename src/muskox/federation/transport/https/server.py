"""The coordinator's one port: its socket, its certificate and its thread."""

import asyncio
import errno
import os
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from muskox.errors import MuskoxError
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.transport.https import wire
from muskox.federation.transport.https.link import HttpsLink

RENEWAL_SECONDS = 3600


@contextmanager
def open_link(folder: CoordinatorFolder) -> Iterator[HttpsLink]:
    with _listen(folder) as listener:
        folder.load_certificate(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        link = HttpsLink(folder, loop := asyncio.new_event_loop())

        async def renew() -> None:
            with suppress(MuskoxError):  # a file that is being replaced: the last one still holds
                folder.load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
                folder.load_certificate(tls)

        server = uvicorn.Server(
            uvicorn.Config(
                link.app,
                ssl_context_factory=lambda *_: tls,
                callback_notify=renew,
                timeout_notify=RENEWAL_SECONDS,
                http="h11",  # which limits the size of headers
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="critical",
                server_header=False,
                timeout_keep_alive=wire.CHUNK_SECONDS,  # it counts while an answer is still leaving
                timeout_graceful_shutdown=1,
            )
        )

        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(server.serve([listener]))

        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            yield link
        finally:
            link.end_polls()
            server.should_exit = True
            thread.join(5)


def _listen(folder: CoordinatorFolder) -> socket.socket:
    where = folder.listen
    try:
        family = socket.AF_INET6 if ":" in where.host else socket.AF_INET
        listener = socket.create_server(
            (where.host, where.port), family=family, dualstack_ipv6=where.host == "::"
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        remedy = "Stop the other `serve`, if there is one"
        if error.errno == errno.EACCES:
            remedy = "Grant it CAP_NET_BIND_SERVICE, as a port below 1024 needs"
        raise MuskoxError(
            f"Cannot listen on {where}: {reason}. {remedy}, or change `listen` in {folder.config}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
    return listener
