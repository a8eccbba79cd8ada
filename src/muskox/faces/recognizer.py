"""A face model with its gallery: it names the faces in a photo."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from muskox import cpu
from muskox.errors import MuskoxError
from muskox.faces import embeddings
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import UNKNOWN
from muskox.faces.gallery.folder import Edit, GalleryFolder
from muskox.faces.matching.matcher import Match, Matcher
from muskox.faces.models.face_model import open_face_model
from muskox.faces.photos import Photo
from muskox.serving.predictor import Floats

_QUICK_BYTES = 2**20  # a gallery this small is read in less time than a photo takes


class Recognizer:
    """It reloads the gallery when the file changes.

    A large gallery is reloaded in the background, unless a person was removed from it.
    """

    def __init__(self, model: Path, folder: GalleryFolder) -> None:
        self.model, self.folder = open_face_model(model, cpu.cores()), folder
        embeddings.check_not_collapsed(self.model)
        scores = self.model.card.strangers
        self.empty_gallery = Gallery(self.model.fingerprint, self.model.name, scores=scores)
        self._loading = threading.Lock()
        self._failure: MuskoxError | None = None
        self._read()

    def _read(self) -> None:
        self._matcher = Matcher(self.folder.read(self.empty_gallery))

    def _reload_if_changed(self) -> None:
        with self._loading:
            try:
                if self.folder.revision() != self._matcher.gallery.revision:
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
        if self.folder.revision() != self._matcher.gallery.revision:
            lost_someone = not self.folder.names().issuperset(self._matcher.gallery.people.names)
            if self._failure or lost_someone or self.folder.size() <= _QUICK_BYTES:
                self._reload_if_changed()
            elif not self._loading.locked():
                threading.Thread(target=self.refresh, daemon=True).start()
        return self._matcher

    def embed(self, photo: Photo) -> Floats:
        return embeddings.embed(self.model, [face.crop for face in photo.faces])

    def match(self, photo: Photo) -> list[Match]:
        return self.matcher.match(self.embed(photo)) if photo.faces else []

    def recognize(self, photo: Photo) -> list[dict[str, Any]]:
        return predictions(photo, self.match(photo))

    def similarity(self, first: Photo, second: Photo) -> float:
        """Of the largest faces: the second's confidence if the first were enrolled alone."""
        enrolled = embeddings.embed_person(self.model, "", [first.faces[0].crop])
        vectors = embeddings.embed(self.model, [second.faces[0].crop])
        gallery = replace(self.matcher.gallery, people=enrolled)
        return round(float(Matcher(gallery).confidences(vectors).max()), 4)

    def change(self, edit: Edit) -> tuple[Gallery, Gallery]:
        """Gives the gallery before and after."""
        galleries = self.folder.update(edit, self.empty_gallery)
        self._reload_if_changed()  # now, so that a removed person leaves memory too
        return galleries


def predictions(photo: Photo, matches: Sequence[Match]) -> list[dict[str, Any]]:
    """The faces as DeepStack's API gives them."""
    return [
        {"userid": match.nearest or UNKNOWN, "confidence": match.confidence} | photo.box(face)
        for face, match in zip(photo.faces, matches, strict=True)
    ]
