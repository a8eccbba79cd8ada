"""What every route is given: the recognizer, and all that the service holds in memory."""

import threading
import time
from contextlib import suppress

import numpy as np
from PIL import Image
from starlette.datastructures import FormData, UploadFile

from muskox import cpu, memory
from muskox.data.decoders import image_files
from muskox.events import warn
from muskox.faces import photos
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.folder import Edit
from muskox.faces.matching import visits
from muskox.faces.matching.matcher import Match, Matcher
from muskox.faces.photos import Photo
from muskox.faces.recognizer import Recognizer
from muskox.faces.web.kept_faces import KeptFace, KeptFaces
from muskox.serving.http import uploads

MOST_UPLOADED = 200
_RECENT_SECONDS, _UPLOADED_SECONDS = 24 * 3600, 3600


class Door:
    def __init__(self, recognizer: Recognizer, recent: int) -> None:
        self.recognizer, self._visits = recognizer, visits.Visits()
        self.recent = KeptFaces(recent, _RECENT_SECONDS)
        self.uploaded = KeptFaces(MOST_UPLOADED, _UPLOADED_SECONDS)  # and not yet added
        self._gallery = recognizer.matcher.gallery  # that the kept faces were matched against
        self._decoding, self._following = threading.Lock(), threading.Lock()

    def read_photo(self, file: UploadFile, preview: int = 0) -> Photo:
        """A picture of too many pixels raises a `MuskoxError`."""
        layout = self.recognizer.model.layout
        with self._decoding:  # two large photos at once would double the service's memory
            if not _is_frame(file):
                memory.trim()
            return photos.read_photo(file.file, layout, image_files.UPLOADS, cpu.cores(), preview)

    def see(self, photo: Photo) -> list[Match]:
        """Matches a camera's frame, as part of a visit."""
        if not photo.faces:
            return []
        vectors = self.recognizer.embed(photo)
        matches = self._visits.match(self.recognizer.matcher, vectors, time.monotonic())
        self.recent.add(map(KeptFace, (face.crop for face in photo.faces), vectors, matches))
        return matches

    def change(self, edit: Edit) -> tuple[Gallery, Gallery]:
        galleries = self.recognizer.change(edit)
        # The API's answers have no place for these, so they go to the service's log.
        for warning in self.follow_gallery().warnings():
            warn(warning)
        return galleries

    def follow_gallery(self) -> Matcher:
        """Drops the faces that are too old or of a removed person, and matches the others again."""
        self._visits.forget(time.monotonic() - visits.SECONDS)
        for kept in (self.recent, self.uploaded):
            kept.forget_old()
        with self._following:
            before, matcher = self._gallery, self.recognizer.matcher
            if matcher.gallery.revision != before.revision:
                if matcher.gallery.removals != before.removals:
                    self._forget_removed(before, matcher.gallery)
                self.recent.match_again(matcher)
                self._gallery = matcher.gallery
        return matcher

    def _forget_removed(self, before: Gallery, after: Gallery) -> None:
        removed = set(before.people.names) - set(after.people.names)
        matcher = Matcher(before)
        self._visits.forget(np.inf)
        for kept in (self.recent, self.uploaded):
            faces = kept.newest_first()
            likes = matcher.resembled(np.array([face.vector for face in faces]))
            kept.forget({f.id for f, like in zip(faces, likes, strict=True) if like in removed})


def _is_frame(file: UploadFile) -> bool:
    with suppress(Exception), Image.open(file.file, formats=["JPEG", "PNG"]) as image:
        return max(image.size) <= photos.LONGEST_SIDE
    return False


def userid(form: FormData) -> str:
    return uploads.text(form, "userid", "the person's name")
