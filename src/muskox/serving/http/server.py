"""The HTTP server: authentication, queues and the access log."""

import asyncio
import hmac
import ipaddress
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any
from urllib.parse import quote

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from muskox import memory
from muskox.data.decoders import image_files
from muskox.errors import MuskoxError, printable
from muskox.serving.http import uploads
from muskox.serving.http.uploads import RefusedError

MAX_QUEUED = 32
_IN_MEMORY = 2**21  # bytes of an upload, shared out among those that are queued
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
    answer: Callable[..., Any]
    """From a form to a `Reply`. Unless it is a coroutine, it runs on its queue's one thread."""
    writes: bool = False  # such requests have a queue of their own
    is_routine: bool = False  # asked every few seconds, so it is logged only when it fails


@dataclass(frozen=True)
class Service:
    """A `MuskoxError` may name local paths, so it goes to the log, and the caller gets `fault`."""

    routes: Mapping[str, Route]
    fault: str
    usage: str  # the answer to any other path
    files: Path  # the folder of its page
    check_health: Callable[[], object] = bool
    most_queued: int = MAX_QUEUED  # requests being read, waiting or answered, in each queue
    metrics: Callable[[], Response] | None = None
    observe: Callable[[int, float], object] | None = None  # a route's status and seconds


class _App:
    def __init__(self, service: Service, api_key: str | None) -> None:
        self._service, self._key, self._queued = service, api_key, Counter[bool]()
        # One photo at a time, on every core: the quickest answer, and memory that does not grow.
        self._workers = {writes: ThreadPoolExecutor(1) for writes in (False, True)}
        self._files = {
            f"/{path.name.removesuffix('index.html')}": (path.read_bytes(), _TYPES[path.suffix])
            for path in service.files.iterdir()
            if path.suffix in _TYPES
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The log has a line for each request, with no query, name or picture in it."""
        started, path = time.perf_counter(), scope["path"].removesuffix("/") or "/"
        route = self._service.routes.get(path)
        response = await self._respond(Request(scope, receive), path, route)
        spent, status = time.perf_counter() - started, response.status_code
        is_routine = route.is_routine if route else path in {"/health", "/metrics"}
        if status != 200 or not is_routine:
            caller, asked = (scope.get("client") or "-")[0], quote(scope["path"][:_LOGGED_PATH])
            _log.info("%s %s %s %d %.0f ms", caller, scope["method"], asked, status, 1000 * spent)
        if route and self._service.observe:
            self._service.observe(status, spent)
        await response(scope, receive, send)

    async def _respond(self, request: Request, path: str, route: Route | None) -> Response:
        try:
            if request.method not in ({"POST"} if route else {"GET", "HEAD"}):
                raise RefusedError(405 if route else 404, self._service.usage)
            return await (self._post(request, route) if route else self._get(request, path))
        except RefusedError as error:
            return _failure(error.status, str(error))
        except MuskoxError as error:
            _log.error("Error: %s", printable(str(error)))
            status, fault = 500 if route else 503, self._service.fault
        except Exception:
            _log.exception("A request failed.")
            status, fault = 500, "The request failed."
        return _failure(status, f"{fault} The service's log says why.")

    async def _get(self, request: Request, path: str) -> Response:
        if path in self._files:
            return Response(self._files[path][0], 200, _HEADERS, self._files[path][1])
        if path == "/health":  # it needs no key, so it says nothing more
            await asyncio.to_thread(self._service.check_health)
            return JSONResponse({"success": True})
        if path == "/metrics" and self._service.metrics:
            self._require_key(_bearer(request))
            return self._service.metrics()
        raise RefusedError(404, self._service.usage)

    async def _post(self, request: Request, route: Route) -> Response:
        if self._key is None and not _is_program_or_own_page(request):
            raise RefusedError(403, "Other pages may call this service only if it has an API key.")
        if bearer := _bearer(request):  # before any upload
            self._require_key(bearer)
        if self._queued[route.writes] >= (most := self._service.most_queued):
            raise RefusedError(503, f"{most} requests are waiting, the limit. Try again.")
        self._queued[route.writes] += 1
        try:
            form = await uploads.read_form(request, _IN_MEMORY // self._queued[route.writes])
            try:
                self._require_key(bearer or form.get("api_key"))
                reply = await (
                    route.answer(form)
                    if iscoroutinefunction(route.answer)
                    else asyncio.wrap_future(self._workers[route.writes].submit(route.answer, form))
                )
                return JSONResponse(reply, headers=_HEADERS)
            finally:
                await form.close()
        finally:
            self._queued[route.writes] -= 1

    def _require_key(self, sent: object) -> None:
        if self._key is None:
            return
        if not (isinstance(sent, str) and hmac.compare_digest(_bytes(sent), _bytes(self._key))):
            raise RefusedError(401, _NO_KEY)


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


def build(service: Service, api_key: str | None) -> uvicorn.Server:
    app = _App(service, api_key)
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", lifespan="off"))


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    lines = logging.StreamHandler()
    lines.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    _log.addHandler(lines)
    _log.setLevel(logging.INFO)
    memory.trim()
    memory.reuse_blocks(memory.SERVING)
    with image_files.own_pixel_limit(), suppress(KeyboardInterrupt):
        server.run([listener])
