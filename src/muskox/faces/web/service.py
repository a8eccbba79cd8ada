"""The HTTP server: authentication, queues and the access log."""

import asyncio
import hmac
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from urllib.parse import quote

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route as Path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from muskox import cpu
from muskox.data.decoders import image_files
from muskox.errors import MuskoxError, printable
from muskox.faces.detection import mtcnn_networks
from muskox.faces.gallery import EnrolmentError
from muskox.faces.recognizer import Recognizer
from muskox.faces.web import deepstack, page_routes, uploads
from muskox.faces.web.context import Context, Reply, Route
from muskox.faces.web.recent_faces import RecentFaces
from muskox.faces.web.uploads import RefusedError

MAX_QUEUED = 32  # requests that are being read, are waiting or are being answered, in each queue
_LOGGED_PATH, _MAINTAIN_SECONDS = 200, 2

_log = logging.getLogger(__name__)


class _Queue:
    """One photo at a time, on every core: the quickest answer, and memory that does not grow."""

    def __init__(self) -> None:
        self.worker, self.queued = ThreadPoolExecutor(1), 0


class _Service:
    def __init__(self, context: Context, api_key: str | None) -> None:
        self._desk, self._key = context, api_key
        self._reading, self._writing = _Queue(), _Queue()

    async def endpoint(self, route: Route, request: Request) -> Response:
        try:
            answer = {"success": True} | await self._answer(route, request)
            return JSONResponse(answer, headers=page_routes.HEADERS)
        except RefusedError as error:
            return _failure(error.status, str(error))
        except EnrolmentError as error:
            return _failure(400, str(error))
        except MuskoxError as error:
            return _gallery_failure(error, 500)

    def health(self, request: Request) -> Response:
        """It needs no key, so it says nothing of who is enrolled."""
        try:
            self._desk.recognizer.matcher  # noqa: B018
        except MuskoxError as error:
            return _gallery_failure(error, 503)
        return JSONResponse({"success": True})

    async def _answer(self, route: Route, request: Request) -> Reply:
        if self._key is None and not _is_program_or_own_page(request):
            raise RefusedError(403, "Other pages may call this service only if it has an API key.")
        queue = self._writing if route.writes else self._reading
        if queue.queued >= MAX_QUEUED:
            raise RefusedError(503, f"{MAX_QUEUED} requests are waiting, the limit. Try again.")
        queue.queued += 1
        try:
            form = await uploads.read_form(request)
            try:
                self._check_key(form)
                return await asyncio.wrap_future(
                    queue.worker.submit(route.answer, self._desk, form)
                )
            finally:
                await form.close()
        finally:
            queue.queued -= 1

    def _check_key(self, form: FormData) -> None:
        if self._key is None:
            return
        sent = form.get("api_key")
        if not isinstance(sent, str) or not hmac.compare_digest(_bytes(sent), _bytes(self._key)):
            raise RefusedError(401, "Incorrect api key. Send it in the field 'api_key'.")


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
    return text.encode(errors="surrogatepass")


def _failure(status: int, reason: str) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"success": False, "error": printable(reason)}, status, headers)


def _gallery_failure(error: MuskoxError, status: int) -> Response:
    """The error names local paths, which are not for the caller."""
    _log.error("Error: %s", printable(str(error)))
    return _failure(status, "The gallery cannot be used. The service's log says why.")


def _handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _failure(error.status_code, f"Send a POST to one of {', '.join(deepstack.ROUTES)}.")
    return _failure(500, "The request failed. The service's log says why.")


def _static_file(content: bytes, kind: str, request: Request) -> Response:
    return Response(content, media_type=kind, headers=page_routes.HEADERS)


def _with_access_log(app: ASGIApp) -> Callable[[Scope, Receive, Send], Awaitable[None]]:
    """A line for each request. It has no query, name or picture in it."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def log_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                caller, path = (scope.get("client") or "-")[0], quote(scope["path"][:_LOGGED_PATH])
                spent, status = 1000 * (time.perf_counter() - started), message["status"]
                # An open page and a monitor ask every few seconds.
                is_routine = status == 200 and path in {"/page/state", "/health"}
                level = logging.DEBUG if is_routine else logging.INFO
                _log.log(level, "%s %s %s %d %.0f ms", caller, scope["method"], path, status, spent)
            await send(message)

        await app(scope, receive, log_and_send)

    return call


def _maintain(context: Context, server: uvicorn.Server) -> None:
    """Reloads the gallery and drops old faces, since the next request may be days away."""
    while not server.should_exit:
        context.recognizer.refresh()
        with suppress(MuskoxError):  # the next request reports it
            context.prune_recent()
        time.sleep(_MAINTAIN_SECONDS)


def build(recognizer: Recognizer, api_key: str | None, recent: int) -> uvicorn.Server:
    mtcnn_networks.open_networks(cpu.cores())  # so that the first caller does not wait for them
    service = _Service(context := Context(recognizer, RecentFaces(recent)), api_key)
    paths = [
        Path(spelling, partial(service.endpoint, route), methods=["POST"])
        for path, route in (deepstack.ROUTES | page_routes.ROUTES).items()
        for spelling in (path, f"{path}/")
    ]
    paths += [
        Path(path, partial(_static_file, file.read_bytes(), kind))
        for path, (file, kind) in page_routes.FILES.items()
    ]
    handlers = {HTTPException: _handle_exception, Exception: _handle_exception}
    app = Starlette(routes=[*paths, Path("/health", service.health)], exception_handlers=handlers)
    config = uvicorn.Config(_with_access_log(app), log_level="warning", ws="none", lifespan="off")
    server = uvicorn.Server(config)
    threading.Thread(target=_maintain, args=(context, server), daemon=True).start()
    return server


def serve(
    recognizer: Recognizer, listener: socket.socket, api_key: str | None, recent: int
) -> None:
    lines = logging.StreamHandler()
    lines.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    _log.addHandler(lines)
    _log.setLevel(logging.INFO)
    with image_files.own_pixel_limit():
        build(recognizer, api_key, recent).run([listener])
