"""A face model with its gallery: it names the faces in a photo, and enrols people."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from muskox import cpu
from muskox.errors import MuskoxError
from muskox.events import warn
from muskox.faces import embeddings
from muskox.faces.gallery import Gallery, GalleryFolder
from muskox.faces.matching.matcher import Match, Matcher
from muskox.faces.models.face_model import open_face_model
from muskox.faces.photos import Photo

_QUICK_BYTES = 2**20  # a gallery this small is read in less time than a photo takes


class Recognizer:
    """It reloads the gallery when the file changes.

    A large gallery is reloaded in the background, unless a person was removed from it.
    """

    def __init__(self, model: Path, folder: GalleryFolder) -> None:
        self.model, self.folder = open_face_model(model, cpu.cores()), folder
        embeddings.check_not_collapsed(self.model)
        card = self.model.card
        self.empty_gallery = Gallery(
            self.model.fingerprint, self.model.name, scores=card.strangers, threshold=card.threshold
        )
        self._loading = threading.Lock()
        self._failure: MuskoxError | None = None
        self._read()

    def _read(self) -> None:
        # Read first, so that a change in between makes the next call load again.
        revision = self.folder.revision()
        self._matcher = Matcher(self.folder.read(self.empty_gallery))
        self._revision = revision

    def _reload_if_changed(self) -> None:
        with self._loading:
            try:
                if self.folder.revision() != self._revision:
                    self._read()
            except MuskoxError as error:
                self._failure = error
                raise
            self._failure = None

    def refresh(self) -> None:
        with suppress(MuskoxError):  # the next request reports it
            self._reload_if_changed()

    @property
    def matcher(self) -> Matcher:
        if self.folder.revision() != self._revision:
            lost_someone = not self.folder.names().issuperset(self._matcher.gallery.people.names)
            if self._failure or lost_someone or self.folder.size() <= _QUICK_BYTES:
                self._reload_if_changed()
            elif not self._loading.locked():
                threading.Thread(target=self.refresh, daemon=True).start()
        return self._matcher

    def match(self, photo: Photo) -> list[Match]:
        if not photo.faces:
            return []
        return self.matcher.match(embeddings.embed(self.model, [face.crop for face in photo.faces]))

    def recognize(self, photo: Photo) -> list[dict[str, Any]]:
        return predictions(photo, self.match(photo))

    def similarity(self, first: Photo, second: Photo) -> float:
        """Of the largest faces: the second's confidence if the first were enrolled alone."""
        enrolled = embeddings.embed_person(self.model, "", [first.faces[0].crop])
        vectors = embeddings.embed(self.model, [second.faces[0].crop])
        gallery = replace(self.matcher.gallery, people=enrolled)
        return round(float(Matcher(gallery).confidences(vectors).max()), 4)

    def enrol(self, name: str, crops: Sequence[Image.Image]) -> None:
        faces = embeddings.embed_person(self.model, name, crops)
        self._change(lambda gallery: gallery.with_faces(faces))

    def remove(self, name: str) -> None:
        self._change(lambda gallery: gallery.without_people([name]))

    def _change(self, change: Callable[[Gallery], Gallery]) -> None:
        self.folder.update(change, self.empty_gallery)
        self._reload_if_changed()  # now, so that a removed person leaves memory too
        # The API's answers have no place for these, so they go to the service's log.
        for warning in self._matcher.warnings():
            warn(warning)


def predictions(photo: Photo, matches: Sequence[Match]) -> list[dict[str, Any]]:
    """The faces as DeepStack's API gives them."""
    return [
        dict(zip(("userid", "confidence"), match.identity, strict=True)) | photo.box(face)
        for face, match in zip(photo.faces, matches, strict=True)
    ]
