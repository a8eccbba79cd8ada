"""The web page: its files, and the routes that only it calls. They speak a household's words."""

import io
from collections import Counter
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.datastructures import FormData

from muskox.errors import MuskoxError
from muskox.faces import embeddings
from muskox.faces.gallery import edits
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import EditError, FaceTable, check_name
from muskox.faces.matching import doubts
from muskox.faces.matching.matcher import Match, Matcher
from muskox.faces.photos import Photo
from muskox.faces.web.door import MOST_UPLOADED, Door
from muskox.faces.web.editing import data_url, read_ids
from muskox.faces.web.kept_faces import KeptFace
from muskox.serving.http import uploads
from muskox.serving.http.server import Reply, Route
from muskox.serving.http.uploads import RefusedError

_PREVIEW = 960


class _Addition(BaseModel):
    id: str
    name: str
    is_sure: bool = False  # the household was asked, and says that it is them


_ADDITIONS: TypeAdapter[list[_Addition]] = TypeAdapter(
    Annotated[list[_Addition], Field(min_length=1, max_length=MOST_UPLOADED)]
)


def state(door: Door, form: FormData) -> Reply:
    """The field `has` lists the recent faces whose pictures the page need not be sent again."""
    matcher, has = door.follow_gallery(), set(str(form.get("has", "")).split())
    gallery = matcher.gallery
    waiting = Counter(gallery.people.names[gallery.people.set_aside])
    people = sorted(gallery.photo_counts().items(), key=lambda person: person[0].casefold())
    return {
        "revision": gallery.revision,
        "people": [{"name": name, "photos": n, "waiting": waiting[name]} for name, n in people],
        "doubles": matcher.doubles,
        "change": gallery.last_change,
        "is_undone": gallery.is_undone,
        "one_in": round(1 / gallery.rate) if matcher.calibrated else None,
        "is_strict": matcher.is_tightened,
        "most_photos": MOST_UPLOADED,
        "most_bytes": uploads.MAX_BYTES,
        "may_keep": door.recent.most > 0,
        "keeps": door.recent.is_on,
        "recent": [_describe(face, face.id not in has) for face in door.recent.newest_first()],
    }


def try_photo(door: Door, form: FormData) -> Reply:
    """It is no visit, so nothing is kept. The picture comes back, as few browsers can show HEIC."""
    photo, content = _read_photo(door, form, _PREVIEW), io.BytesIO()
    assert photo.preview is not None
    photo.preview.save(content, "JPEG", quality=80)
    found = zip(photo.faces, door.recognizer.match(photo), strict=True)
    faces = [{"box": face.box, "name": match.nearest} for face, match in found]
    return {"picture": data_url(content.getvalue()), "faces": faces}


def upload(door: Door, form: FormData) -> Reply:
    """It holds the face until `add`, so that many photos are one change, which can be cancelled."""
    photo = _read_photo(door, form)
    if not photo.faces:
        raise EditError("No face was found in it.")
    if photo.problem:
        raise EditError(f"It shows {len(photo.faces)} people. Choose a photo of one person alone.")
    vector = door.recognizer.embed(photo)[0]
    door.uploaded.add([face := KeptFace(photo.faces[0].crop, vector, Match())])
    return {"id": face.id}


def discard(door: Door, form: FormData) -> Reply:
    door.uploaded.forget(read_ids(form))
    return {}


def add(door: Door, form: FormData) -> Reply:
    """Adds uploaded or recent faces. While any is doubtful it adds none, and gives `doubts`."""
    try:
        wanted = _ADDITIONS.validate_json(uploads.text(form, "faces", "the faces"))
    except ValidationError:
        raise RefusedError(400, "Send a list of faces as JSON, in the field 'faces'.") from None
    door.follow_gallery()
    kept = {face.id: face for each in (door.uploaded, door.recent) for face in each.newest_first()}
    if not kept.keys() >= (ids := {each.id for each in wanted}):
        raise EditError("Those photos are no longer here, so nothing was added.")
    model = door.recognizer.model
    faces = FaceTable.concatenate(
        [embeddings.embed_person(model, check_name(w.name), [kept[w.id].crop]) for w in wanted]
    )

    def edit(gallery: Gallery) -> Gallery:
        if (known := str(form.get("known", ""))) and not gallery.people.has_name([known]).any():
            raise EditError(f"{known} has just been removed or renamed, so nothing was added.")
        new = edits.add(gallery, faces, np.array([each.is_sure for each in wanted]))
        doubted.extend(_list_doubts(new, faces, wanted))
        return gallery if doubted else new

    doubted: list[Reply] = []
    unknown = [face for face in door.recent.newest_first() if not face.match.is_match]
    old, new = door.change(edit)
    if doubted:
        return {"doubts": doubted}
    door.uploaded.forget(ids)
    totals = Counter(new.people.names)
    added = totals - Counter(old.people.names)
    return {
        "added": [{"name": name, "photos": n, "total": totals[name]} for name, n in added.items()],
        "revision": new.revision,
        "repeated": len(faces) - added.total(),
        "recognised": sum(face.match.is_match for face in unknown if face.id not in ids),
    }


def keep_recent(door: Door, form: FormData) -> Reply:
    door.recent.switch(form.get("on") == "true")
    return {}


ROUTES = {
    "/page/state": Route(state, is_routine=True),
    "/page/try": Route(try_photo),
    "/page/upload": Route(upload),
    "/page/discard": Route(discard),
    "/page/add": Route(add, writes=True),
    "/page/keep": Route(keep_recent),
}


def _read_photo(door: Door, form: FormData, preview: int = 0) -> Photo:
    try:
        photo = door.read_photo(uploads.image(form), preview)
    except MuskoxError:
        raise EditError("It is too large. Choose a smaller copy, or a screenshot of it.") from None
    if photo.error:
        raise EditError("It is not a photo, or it is damaged.")
    return photo


def _list_doubts(gallery: Gallery, faces: FaceTable, wanted: list[_Addition]) -> list[Reply]:
    found = {(d.name, d.id): d for d in doubts.list_doubts(Matcher(gallery)) if d.is_set_aside}
    keys = zip(
        map(gallery.people.spell, faces.names),
        faces.with_digests_from(gallery.people).ids,
        strict=True,
    )
    return [
        {"id": each.id, "picture": data_url(picture), "looks_like": doubt.looks_like}
        for each, picture, key in zip(wanted, faces.pictures, keys, strict=True)
        if (doubt := found.get(key))
    ]


def _describe(face: KeptFace, with_picture: bool) -> Reply:
    picture = data_url(embeddings.to_picture(face.crop)) if with_picture else ""
    return {"id": face.id, "time": face.time, "picture": picture, "name": face.match.nearest}
