"""The web page: its files, and the routes that only it calls."""

import base64
import io
from pathlib import Path

from starlette.datastructures import FormData

from muskox.faces.gallery import check_name
from muskox.faces.matching.matcher import Match
from muskox.faces.web.context import Context, Reply, Route, userid
from muskox.faces.web.recent_faces import RecentFace
from muskox.faces.web.uploads import RefusedError

_STATIC = Path(__file__).parent / "static"
FILES = {
    "/": (_STATIC / "index.html", "text/html"),
    "/page.js": (_STATIC / "page.js", "text/javascript"),
    "/page.css": (_STATIC / "page.css", "text/css"),
}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data: blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def state(context: Context, form: FormData) -> Reply:
    """The field `has` lists the recent faces whose pictures the page need not be sent again."""
    context.prune_recent()
    matcher, has = context.recognizer.matcher, set(str(form.get("has", "")).split())
    people = sorted(matcher.gallery.photo_counts().items(), key=lambda p: p[0].casefold())
    return {
        "people": [{"name": name, "photos": photos} for name, photos in people],
        "basis": matcher.explanation if matcher.calibrated else "",
        "warnings": matcher.warnings(),
        "may_keep": context.recent.most > 0,
        "keeps": context.recent.is_on,
        "recent": [
            {"id": each.id, "time": each.time, "picture": "" if each.id in has else _picture(each)}
            | _to_json(each.match)
            for each in context.recent.newest_first()
        ],
    }


def try_photo(context: Context, form: FormData) -> Reply:
    photo = context.image(form)
    matches = zip(photo.faces, context.match_and_remember(photo), strict=True)
    return {"faces": [{"box": face.box} | _to_json(match) for face, match in matches]}


def name_face(context: Context, form: FormData) -> Reply:
    name, wanted = check_name(userid(form)), form.get("id")
    if not (crops := [each.crop for each in context.recent.newest_first() if each.id == wanted]):
        raise RefusedError(400, "That face is no longer among the recent ones.")
    context.recognizer.enrol(name, crops)
    context.recent.forget(lambda each: each.id == wanted)
    return {}


def keep_recent(context: Context, form: FormData) -> Reply:
    context.recent.switch(form.get("on") == "true")
    return {}


ROUTES = {
    "/page/state": Route(state),
    "/page/try": Route(try_photo),
    "/page/name": Route(name_face, writes=True),
    "/page/keep": Route(keep_recent),
}


def _to_json(match: Match) -> Reply:
    return {"nearest": match.nearest, "score": match.confidence, "matches": match.is_match}


def _picture(face: RecentFace) -> str:
    face.crop.save(content := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
