"""The door as an HTTP service."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import uvicorn
from starlette.datastructures import FormData

from muskox import cpu
from muskox.errors import MuskoxError
from muskox.faces.detection import mtcnn_networks
from muskox.faces.gallery.faces import EditError
from muskox.faces.recognizer import Recognizer
from muskox.faces.web import deepstack, editing, page
from muskox.faces.web.door import Door
from muskox.serving.http import server
from muskox.serving.http.server import Reply
from muskox.serving.http.uploads import RefusedError

API = deepstack.ROUTES | editing.ROUTES
_MAINTAIN_SECONDS = 2


def build(recognizer: Recognizer, api_key: str | None, recent: int) -> uvicorn.Server:
    mtcnn_networks.open_networks(cpu.cores())  # so that the first caller does not wait for them
    door = Door(recognizer, recent)
    service = server.Service(
        routes={
            path: replace(route, answer=partial(_answer, door, route.answer))
            for path, route in (API | page.ROUTES).items()
        },
        check_health=lambda: recognizer.matcher,
        fault="The gallery cannot be used.",
        usage=f"Send a POST to one of {', '.join(API)}.",
        files=Path(__file__).with_name("static"),
    )
    built = server.build(service, api_key)
    threading.Thread(target=_maintain, args=(door, built), daemon=True).start()
    return built


def _answer(door: Door, answer: Callable[[Door, FormData], Reply], form: FormData) -> Reply:
    try:
        return {"success": True} | answer(door, form)
    except EditError as error:
        raise RefusedError(400, str(error)) from None


def _maintain(door: Door, built: uvicorn.Server) -> None:
    """Reloads the gallery and drops old faces, since the next request may be days away."""
    while not built.should_exit:
        door.recognizer.refresh()
        with suppress(MuskoxError):  # the next request reports it
            door.follow_gallery()
        time.sleep(_MAINTAIN_SECONDS)
