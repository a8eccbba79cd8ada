"""The HTTP server: authentication, queues and the access log."""

import asyncio
import hmac
import ipaddress
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any
from urllib.parse import quote

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route as Endpoint
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from muskox.data.decoders import image_files
from muskox.errors import MuskoxError, printable
from muskox.serving.http import uploads
from muskox.serving.http.uploads import RefusedError

MAX_QUEUED = 32
_IN_MEMORY = 2**20  # bytes of the first upload in a queue. The n-th keeps an n-th of that
_LOGGED_PATH = 200
_NO_KEY = "Incorrect api key. Send it as 'Authorization: Bearer KEY', or in the field 'api_key'."
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".json": "application/json",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

_log = logging.getLogger(__name__)


Reply = dict[str, Any]


@dataclass(frozen=True)
class Route:
    answer: Callable[[FormData], Any]
    """It gives a `Reply`. Unless it is a coroutine, it runs on its queue's one thread."""
    writes: bool = False  # such requests have a queue of their own
    is_routine: bool = False  # asked every few seconds, so it is logged only when it fails


@dataclass(frozen=True)
class Service:
    """A `MuskoxError` may name local paths, so it goes to the log, and the caller gets `fault`."""

    routes: Mapping[str, Route]
    check_health: Callable[[], object]
    fault: str
    usage: str  # the answer to any other path
    files: Mapping[str, tuple[bytes, str]] = field(default_factory=dict)  # content, and its type
    most_queued: int = MAX_QUEUED  # requests being read, waiting or answered, in each queue
    metrics: Callable[[], Response] | None = None
    observe: Callable[[str, int, float], object] | None = None  # a path, its status and seconds


def read_files(folder: Path) -> dict[str, tuple[bytes, str]]:
    return {
        f"/{path.name.removesuffix('index.html')}": (path.read_bytes(), _TYPES[path.suffix])
        for path in folder.iterdir()
        if path.suffix in _TYPES
    }


class _Queue:
    """One photo at a time, on every core: the quickest answer, and memory that does not grow."""

    def __init__(self) -> None:
        self.worker, self.queued = ThreadPoolExecutor(1), 0


class _Endpoints:
    def __init__(self, service: Service, api_key: str | None) -> None:
        self._service, self._key = service, api_key
        self._reading, self._writing = _Queue(), _Queue()

    async def post(self, route: Route, request: Request) -> Response:
        try:
            return JSONResponse(await self._answer(route, request), headers=_HEADERS)
        except RefusedError as error:
            return _failure(error.status, str(error))
        except MuskoxError as error:
            return self._log_fault(error, 500)

    def health(self, request: Request) -> Response:
        """It needs no key, so it says nothing more."""
        try:
            self._service.check_health()
        except MuskoxError as error:
            return self._log_fault(error, 503)
        return JSONResponse({"success": True})

    def metrics(self, request: Request) -> Response:
        assert self._service.metrics
        return (
            self._service.metrics() if self._has_key(_bearer(request)) else _failure(401, _NO_KEY)
        )

    def handle_exception(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return _failure(error.status_code, self._service.usage)
        return _failure(500, "The request failed. The service's log says why.")

    def _log_fault(self, error: MuskoxError, status: int) -> Response:
        _log.error("Error: %s", printable(str(error)))
        return _failure(status, f"{self._service.fault} The service's log says why.")

    async def _answer(self, route: Route, request: Request) -> object:
        if self._key is None and not _is_program_or_own_page(request):
            raise RefusedError(403, "Other pages may call this service only if it has an API key.")
        queue = self._writing if route.writes else self._reading
        if (bearer := _bearer(request)) and not self._has_key(bearer):  # before any upload
            raise RefusedError(401, _NO_KEY)
        if queue.queued >= (most := self._service.most_queued):
            raise RefusedError(503, f"{most} requests are waiting, the limit. Try again.")
        queue.queued += 1
        try:
            form = await uploads.read_form(request, _IN_MEMORY // queue.queued)
            try:
                if not self._has_key(bearer or form.get("api_key")):
                    raise RefusedError(401, _NO_KEY)
                if iscoroutinefunction(route.answer):
                    return await route.answer(form)
                return await asyncio.wrap_future(queue.worker.submit(route.answer, form))
            finally:
                await form.close()
        finally:
            queue.queued -= 1

    def _has_key(self, sent: object) -> bool:
        if self._key is None:
            return True
        return isinstance(sent, str) and hmac.compare_digest(_bytes(sent), _bytes(self._key))


def _bearer(request: Request) -> str | None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.encode("latin-1").decode(errors="replace") if scheme.lower() == "bearer" else None


def _is_program_or_own_page(request: Request) -> bool:
    """Any page may post a form to loopback, but the browser then says where it came from.

    Another site can point its own name at loopback, so the host must be one that it cannot own.
    """
    if (origin := request.headers.get("origin")) is None:
        return True
    with suppress(ValueError):
        host = request.url.hostname or ""
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
        return is_loopback and origin == f"http://{request.headers.get('host')}"
    return False


def _bytes(text: str) -> bytes:
    """A key that is pasted, or typed on a phone, often comes with a space."""
    return text.strip().encode(errors="surrogatepass")


def _failure(status: int, reason: str) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"success": False, "error": printable(reason)}, status, headers)


def _static_file(content: bytes, kind: str, request: Request) -> Response:
    return Response(content, media_type=kind, headers=_HEADERS)


def _with_access_log(
    app: ASGIApp, routine: set[str], service: Service
) -> Callable[[Scope, Receive, Send], Awaitable[None]]:
    """A line for each request. It has no query, name or picture in it."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def log_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                caller, path = (scope.get("client") or "-")[0], quote(scope["path"][:_LOGGED_PATH])
                spent, status = 1000 * (time.perf_counter() - started), message["status"]
                level = logging.DEBUG if status == 200 and path in routine else logging.INFO
                _log.log(level, "%s %s %s %d %.0f ms", caller, scope["method"], path, status, spent)
                if service.observe:
                    service.observe(path, status, spent / 1000)
            await send(message)

        await app(scope, receive, log_and_send)

    return call


def build(service: Service, api_key: str | None) -> uvicorn.Server:
    endpoints = _Endpoints(service, api_key)
    paths = [
        Endpoint(spelling, partial(endpoints.post, route), methods=["POST"])
        for path, route in service.routes.items()
        for spelling in (path, f"{path}/")
    ]
    paths += [Endpoint(path, partial(_static_file, *file)) for path, file in service.files.items()]
    paths += [Endpoint("/metrics", endpoints.metrics)] if service.metrics else []
    handlers = dict.fromkeys((HTTPException, Exception), endpoints.handle_exception)
    app = Starlette(
        routes=[*paths, Endpoint("/health", endpoints.health)], exception_handlers=handlers
    )
    routine = {
        "/health",
        "/metrics",
        *(path for path, route in service.routes.items() if route.is_routine),
    }
    logged = _with_access_log(app, routine, service)
    return uvicorn.Server(uvicorn.Config(logged, log_level="warning", ws="none", lifespan="off"))


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    lines = logging.StreamHandler()
    lines.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    _log.addHandler(lines)
    _log.setLevel(logging.INFO)
    with image_files.own_pixel_limit(), suppress(KeyboardInterrupt):
        server.run([listener])
