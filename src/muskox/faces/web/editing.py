"""The API's routes for editing the gallery, which DeepStack does not have."""

import base64
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import FormData

from muskox.faces.gallery import edits
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import EditError
from muskox.faces.matching import doubts
from muskox.faces.web.door import Door, userid
from muskox.serving.http import uploads
from muskox.serving.http.server import Reply, Route

_MOST_PICTURES = 500  # in one answer


def list_photos(door: Door, form: FormData) -> Reply:
    """The doubted come first, and then the newest."""
    matcher = door.recognizer.matcher
    name, rows = matcher.gallery.find_person(userid(form))
    doubted = {each.id: each for each in doubts.list_doubts(matcher) if each.name == name}
    photos: list[Reply] = []
    for photo in dict.fromkeys([*doubted, *matcher.gallery.people[rows].ids[::-1]]):
        picture, doubt = None, doubted.get(photo)
        if len(photos) < _MOST_PICTURES:
            with suppress(OSError):
                picture = data_url(door.recognizer.folder.picture(photo).read_bytes())
        photos.append(
            {
                "id": photo,
                "picture": picture,
                "set_aside": bool(doubt and doubt.is_set_aside),
                "looks_like": (doubt and doubt.looks_like) or None,
            }
        )
    return {"userid": name, "photos": photos}


def undo(door: Door, form: FormData) -> Reply:
    """With `revision`, only the change that the caller saw is undone."""

    def edit(gallery: Gallery) -> Gallery:
        if form.get("revision", gallery.revision) != gallery.revision:
            raise EditError("Something else has been changed since, so nothing was undone.")
        return door.recognizer.folder.undo(gallery)

    return _describe(*door.change(edit))


def data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def read_ids(form: FormData) -> list[str]:
    return uploads.text(form, "ids", "the photos' ids").replace(",", " ").split()


def _read_to(form: FormData) -> str:
    return uploads.text(form, "to", "the other name")


def _route(edit: Callable[..., Gallery], *readers: Callable[[FormData], object]) -> Route:
    def answer(door: Door, form: FormData) -> Reply:
        arguments = [read(form) for read in (userid, *readers)]
        return _describe(*door.change(lambda gallery: edit(gallery, *arguments)))

    return Route(answer, writes=True)


def _describe(old: Gallery, new: Gallery) -> Reply:
    return {"message": edits.describe(old, new), "revision": new.revision}


ROUTES = {
    "/v1/vision/face/photos": Route(list_photos),
    "/v1/vision/face/photos/confirm": _route(edits.confirm, read_ids),
    "/v1/vision/face/photos/delete": _route(edits.delete, read_ids),
    "/v1/vision/face/photos/move": _route(edits.move, read_ids, _read_to),
    "/v1/vision/face/rename": _route(edits.rename, _read_to),
    "/v1/vision/face/merge": _route(edits.merge, _read_to),
    "/v1/vision/face/undo": Route(undo, writes=True),
}
