"""The routes of DeepStack's face API, each as a function from a form to its answer."""

import math

from starlette.datastructures import FormData, UploadFile

from muskox.faces.gallery import UNKNOWN, check_name
from muskox.faces.recognizer import predictions
from muskox.faces.web.context import Context, Reply, Route, userid
from muskox.faces.web.uploads import RefusedError


def detect(context: Context, form: FormData) -> Reply:
    least, photo = _min_confidence(form), context.image(form)
    faces = [face for face in photo.faces if face.confidence >= least]
    return {"predictions": [{"confidence": round(f.confidence, 4)} | photo.box(f) for f in faces]}


def recognize(context: Context, form: FormData) -> Reply:
    """`min_confidence` can raise the threshold. It never lowers it, since clients send 0.45."""
    least, photo = _min_confidence(form), context.image(form)
    return {
        "predictions": [
            face if face["confidence"] >= least else face | {"userid": UNKNOWN, "confidence": 0.0}
            for face in predictions(photo, context.match_and_remember(photo))
        ]
    }


def register(context: Context, form: FormData) -> Reply:
    name, found = check_name(userid(form)), [context.read_photo(file) for file in _files(form)]
    crops = [photo.faces[0].crop for photo in found if not photo.problem]
    if not crops:
        sent = ", ".join(photo.problem for photo in found) or "no file"
        raise RefusedError(400, f"Send a picture with exactly one face. This request has {sent}.")
    context.recognizer.enrol(name, crops)
    return {"message": "face added"}


def delete(context: Context, form: FormData) -> Reply:
    context.recognizer.remove(userid(form))
    context.prune_recent()
    return {}


def list_faces(context: Context, form: FormData) -> Reply:
    return {"faces": list(context.recognizer.matcher.gallery.photo_counts())}


def compare(context: Context, form: FormData) -> Reply:
    if len(files := _files(form)) != 2:
        raise RefusedError(400, f"Send two pictures. This request has {len(files)}.")
    first, second = map(context.read_photo, files)
    if not (first.faces and second.faces):
        raise RefusedError(400, "Send two pictures that each show a face.")
    return {"similarity": context.recognizer.similarity(first, second)}


ROUTES = {
    "/v1/vision/face": Route(detect),
    "/v1/vision/face/recognize": Route(recognize),
    "/v1/vision/face/register": Route(register, writes=True),
    "/v1/vision/face/delete": Route(delete, writes=True),
    "/v1/vision/face/list": Route(list_faces),
    "/v1/vision/face/match": Route(compare),
}


def _files(form: FormData) -> list[UploadFile]:
    return [value for _, value in form.multi_items() if isinstance(value, UploadFile)]


def _min_confidence(form: FormData) -> float:
    typed = form.get("min_confidence") or "0"
    try:
        value = float(typed) if isinstance(typed, str) else math.nan
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise RefusedError(400, "min_confidence must be a number from 0 to 1, such as 0.6.")
    return value
