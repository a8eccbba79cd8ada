"""What every route is given, and the readers of form fields that routes share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import FormData, UploadFile

from muskox import cpu
from muskox.data.decoders import image_files
from muskox.errors import MuskoxError
from muskox.faces import photos
from muskox.faces.matching.matcher import Match
from muskox.faces.photos import Photo
from muskox.faces.recognizer import Recognizer
from muskox.faces.web.recent_faces import RecentFace, RecentFaces
from muskox.faces.web.uploads import RefusedError

LIMITS = image_files.Limits(shrunk=64_000_000, whole=13_000_000)

Reply = dict[str, Any]


@dataclass(frozen=True)
class Context:
    recognizer: Recognizer
    recent: RecentFaces

    def read_photo(self, file: UploadFile) -> Photo:
        try:
            photo = photos.read_photo(file.file, self.recognizer.model.layout, LIMITS, cpu.cores())
        except MuskoxError as error:  # too many pixels
            raise RefusedError(400, str(error)) from None
        if photo.error:
            raise RefusedError(400, f"The picture cannot be read: {photo.error}.")
        return photo

    def image(self, form: FormData) -> Photo:
        if not isinstance(file := form.get("image"), UploadFile):
            raise RefusedError(400, "Send a picture as a file, in the field 'image'.")
        return self.read_photo(file)

    def prune_recent(self) -> None:
        """Drops the recent faces that are too old, and those of people who have been removed."""
        enrolled = {"", *self.recognizer.matcher.gallery.people.names}
        self.recent.forget(lambda each: each.is_old or each.match.nearest not in enrolled)

    def match_and_remember(self, photo: Photo) -> list[Match]:
        matches = self.recognizer.match(photo)
        self.recent.add(map(RecentFace, (face.crop for face in photo.faces), matches))
        return matches


@dataclass(frozen=True)
class Route:
    answer: Callable[[Context, FormData], Reply]
    writes: bool = False  # to the gallery. Such requests have a queue of their own


def userid(form: FormData) -> str:
    name = form.get("userid")
    if not isinstance(name, str) or not name.strip():
        raise RefusedError(400, "Send the person's name as text, in the field 'userid'.")
    return name
