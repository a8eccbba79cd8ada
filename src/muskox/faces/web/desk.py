"""What every route works with, and the readers of a form's fields that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import FormData, UploadFile

from muskox import cpu
from muskox.data.decoders import image_files
from muskox.errors import MuskoxError
from muskox.faces import photos
from muskox.faces.door import Door
from muskox.faces.matches import Verdict
from muskox.faces.photos import Photo
from muskox.faces.web.recent import Recent, Sighting
from muskox.faces.web.uploads import RefusedError

LIMITS = image_files.Limits(shrunk=64_000_000, whole=13_000_000)

Answer = dict[str, Any]


@dataclass(frozen=True)
class Desk:
    door: Door
    recent: Recent

    def searched(self, file: UploadFile) -> Photo:
        try:
            photo = photos.search(file.file, self.door.model.layout, LIMITS, cpu.cores())
        except MuskoxError as error:  # too many pixels
            raise RefusedError(400, str(error)) from None
        if photo.error:
            raise RefusedError(400, f"The picture cannot be read: {photo.error}.")
        return photo

    def image(self, form: FormData) -> Photo:
        if not isinstance(file := form.get("image"), UploadFile):
            raise RefusedError(400, "Send a picture as a file, in the field 'image'.")
        return self.searched(file)

    def tidy(self) -> None:
        """Drops the recent faces that are too old, and those of people who have been removed."""
        enrolled = {"", *self.door.matcher.gallery.people.names}
        self.recent.forget(lambda each: each.is_old or each.verdict.nearest not in enrolled)

    def seen(self, photo: Photo) -> list[Verdict]:
        verdicts = self.door.judge(photo)
        self.recent.add(map(Sighting, (face.crop for face in photo.faces), verdicts))
        return verdicts


@dataclass(frozen=True)
class Route:
    answer: Callable[[Desk, FormData], Answer]
    writes: bool = False  # to the gallery. Such requests wait apart from the door's own


def userid(form: FormData) -> str:
    name = form.get("userid")
    if not isinstance(name, str) or not name.strip():
        raise RefusedError(400, "Send the person's name as text, in the field 'userid'.")
    return name
