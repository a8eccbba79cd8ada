"""The web service: who may call it, and how many may wait."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException

from muskox.data import pictures
from muskox.errors import MuskoxError, printable
from muskox.faces import deepstack, detection, uploads
from muskox.faces.door import Door
from muskox.faces.gallery import EnrolmentError
from muskox.faces.uploads import RefusedError

MAX_QUEUED = 32  # requests that are being read, are waiting or are being answered

_log = logging.getLogger(__name__)


class _Service:
    def __init__(self, door: Door, api_key: str | None) -> None:
        self._door, self._key, self._queued = door, api_key, 0
        # One photo at a time, on every core: the quickest answer, and memory that does not grow.
        self._worker = ThreadPoolExecutor(1)

    def endpoint(self, route: deepstack.Route) -> Callable[[Request], Awaitable[JSONResponse]]:
        async def answer(request: Request) -> JSONResponse:
            try:
                return JSONResponse({"success": True} | await self._answer(route, request))
            except RefusedError as error:
                return _failure(error.status, str(error))
            except EnrolmentError as error:
                return _failure(400, str(error))
            except MuskoxError as error:  # it names local paths, which are not for the caller
                _log.error("Error: %s", printable(str(error)))
                return _failure(500, "The gallery cannot be used. The service's log says why.")

        return answer

    async def _answer(self, route: deepstack.Route, request: Request) -> deepstack.Answer:
        # Any web page may post a form to loopback, but the browser then adds this header.
        if self._key is None and "origin" in request.headers:
            raise RefusedError(403, "Web pages may call this service only if it has an API key.")
        if self._queued >= MAX_QUEUED:
            raise RefusedError(503, f"{MAX_QUEUED} requests are waiting, the limit. Try again.")
        self._queued += 1
        try:
            form = await uploads.read_form(request)
            try:
                self._check_key(form)
                return await asyncio.wrap_future(self._worker.submit(route, self._door, form))
            finally:
                await form.close()
        finally:
            self._queued -= 1

    def _check_key(self, form: FormData) -> None:
        if self._key is None:
            return
        sent = form.get("api_key")
        if not isinstance(sent, str) or not hmac.compare_digest(_bytes(sent), _bytes(self._key)):
            raise RefusedError(401, "Incorrect api key. Send it in the field 'api_key'.")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _failure(status: int, reason: str) -> JSONResponse:
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"success": False, "error": printable(reason)}, status, headers)


def _unanswered(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return _failure(error.status_code, f"Send a POST to one of {', '.join(deepstack.ROUTES)}.")
    return _failure(500, "The request failed. The service's log says why.")


def build(door: Door, api_key: str | None) -> uvicorn.Server:
    detection.networks()  # so that the first caller does not wait for them
    service = _Service(door, api_key)
    app = FastAPI(openapi_url=None)
    for path, route in deepstack.ROUTES.items():
        for spelling in (path, f"{path}/"):
            app.post(spelling)(service.endpoint(route))
    for kind in (HTTPException, Exception):
        app.add_exception_handler(kind, _unanswered)
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", lifespan="off"))


def serve(door: Door, listener: socket.socket, api_key: str | None) -> None:
    with pictures.own_pixel_limit():
        build(door, api_key).run([listener])
