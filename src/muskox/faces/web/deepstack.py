"""The routes of DeepStack's face API, each as a function from a form to its answer."""

from contextlib import suppress

from starlette.datastructures import FormData, UploadFile

from muskox.errors import MuskoxError
from muskox.faces import embeddings
from muskox.faces.gallery import edits
from muskox.faces.gallery.faces import check_name
from muskox.faces.matching import doubts
from muskox.faces.matching.matcher import Match
from muskox.faces.photos import Photo
from muskox.faces.recognizer import predictions
from muskox.faces.web.door import Door, userid
from muskox.serving.http import uploads
from muskox.serving.http.server import Reply, Route
from muskox.serving.http.uploads import RefusedError


def detect(door: Door, form: FormData) -> Reply:
    least, photo = _min_confidence(form), _read_photo(door, uploads.image(form))
    faces = [face for face in photo.faces if face.confidence >= least]
    return {"predictions": [{"confidence": round(f.confidence, 4)} | photo.box(f) for f in faces]}


def recognize(door: Door, form: FormData) -> Reply:
    """`min_confidence` can raise the threshold. It never lowers it, since clients send 0.45."""
    least, photo = _min_confidence(form), _read_photo(door, uploads.image(form))
    matches = [match if match.confidence >= least else Match() for match in door.see(photo)]
    return {"predictions": predictions(photo, matches)}


def register(door: Door, form: FormData) -> Reply:
    name, found = check_name(userid(form)), [_read_photo(door, file) for file in _files(form)]
    crops = [photo.faces[0].crop for photo in found if not photo.problem]
    if not crops:
        sent = ", ".join(photo.problem for photo in found) or "no file"
        raise RefusedError(400, f"Send a picture with exactly one face. This request has {sent}.")
    faces = embeddings.embed_person(door.recognizer.model, name, crops)
    is_confirmed = str(form.get("confirm")).lower() in {"true", "1"}
    old, new = door.change(lambda gallery: edits.add(gallery, faces, is_confirmed))
    name, ids = new.people.spell(name), faces.with_digests_from(new.people).ids
    questions = [
        {"id": doubt.id, "looks_like": doubt.looks_like or None}
        for doubt in doubts.list_doubts(door.recognizer.matcher)
        if doubt.is_set_aside and doubt.name == name and doubt.id in ids
    ]
    added = len(new.people) - len(old.people)
    return {"message": "face added", "added": added, "set_aside": questions}


def delete(door: Door, form: FormData) -> Reply:
    name = userid(form)
    door.change(lambda gallery: door.recognizer.folder.remove(gallery, [name]))
    return {}


def list_faces(door: Door, form: FormData) -> Reply:
    return {"faces": list(door.recognizer.matcher.gallery.photo_counts())}


def compare(door: Door, form: FormData) -> Reply:
    if len(files := _files(form)) != 2:
        raise RefusedError(400, f"Send two pictures. This request has {len(files)}.")
    first, second = (_read_photo(door, file) for file in files)
    if not (first.faces and second.faces):
        raise RefusedError(400, "Send two pictures that each show a face.")
    return {"similarity": door.recognizer.similarity(first, second)}


ROUTES = {
    "/v1/vision/face": Route(detect),
    "/v1/vision/face/recognize": Route(recognize),
    "/v1/vision/face/register": Route(register, writes=True),
    "/v1/vision/face/delete": Route(delete, writes=True),
    "/v1/vision/face/list": Route(list_faces),
    "/v1/vision/face/match": Route(compare),
}


def _read_photo(door: Door, file: UploadFile) -> Photo:
    try:
        photo = door.read_photo(file)
    except MuskoxError as error:
        raise RefusedError(400, str(error)) from None
    if photo.error:
        raise RefusedError(400, f"The picture cannot be read: {photo.error}.")
    return photo


def _files(form: FormData) -> list[UploadFile]:
    return [value for _, value in form.multi_items() if isinstance(value, UploadFile)]


def _min_confidence(form: FormData) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(str(form.get("min_confidence") or 0))) <= 1:
            return value
    raise RefusedError(400, "min_confidence must be a number from 0 to 1, such as 0.6.")
