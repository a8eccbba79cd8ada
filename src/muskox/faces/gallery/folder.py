"""The gallery's private folder. `docs/formats.md` has its format.

A change rewrites the whole file and renames it into place, under a lock. So a kill leaves the old
gallery or the new one, readers need no lock, and nothing of a removed person stays behind.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from muskox import files, migrations
from muskox.errors import MuskoxError, first_line, some
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import EditError, FaceTable
from muskox.faces.matching.stranger_scores import StrangerScores

FORMAT = 2
_OWN = _FILE, _UNDO, _PICTURES = "gallery.safetensors", "undo.safetensors", "pictures"
_LOCK, _LOCK_SECONDS = ".lock", 60
_PICTURE = re.compile(r"\.?[0-9a-f]{12}\.jpg(\.\d+\.partial)?")
_GROUPS = ("people", "strangers")
_TENSORS = ("vectors", "wobbles", "digests", "trained")
_HISTORY = ("revision", "previous", "last_change", "is_undone", "removals")
_FIELDS = ("model", "model_name", "rate", *_HISTORY)

Edit = Callable[[Gallery], Gallery]


@dataclass(frozen=True)
class GalleryFolder:
    path: Path

    def exists(self) -> bool:
        # safetensors reports a file that it may not open as missing, which would read as damage.
        try:
            (self.path / _FILE).open("rb").close()
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise MuskoxError(
                f"Cannot read the gallery in {self.path}: {error.strerror}. It is private, so "
                "enrol and serve as the same user."
            ) from None
        return True

    def revision(self) -> str:
        """Differs after every change, and is cheap to read."""
        if not self.exists():
            return ""
        with self._open() as (_, header):
            return str(header["revision"])

    def names(self) -> set[str]:
        if not self.exists():
            return set()
        with self._open() as (_, header):
            return set(header["people"])

    def size(self) -> int:
        with suppress(OSError):
            return (self.path / _FILE).stat().st_size
        return 0

    def picture(self, photo: str) -> Path:
        """It does not exist for a photo that was enrolled before pictures were kept."""
        return self.path / _PICTURES / f"{photo}.jpg"

    def read(self, empty: Gallery | None = None) -> Gallery:
        """`empty` names the model in use, and is the result where there is no gallery yet."""
        if not self.exists():
            if empty is None:
                raise MuskoxError(
                    f"There is no gallery in {self.path}. Give --gallery its folder, or make one "
                    "with `muskox faces enroll`."
                )
            self._refuse_other_content()
            return empty
        found = self._read_file(_FILE)
        if empty is not None and found.model != empty.model:
            raise MuskoxError(
                f"The gallery in {self.path} was made by another model: {found.model_name} with "
                f"fingerprint {found.model[:8]}, and this one has {empty.model[:8]}. Use that "
                "model, or enrol everyone again with a new --gallery."
            )
        return replace(found, scores=empty.scores) if empty and empty.scores else found

    def update(self, edit: Edit, empty: Gallery | None = None) -> tuple[Gallery, Gallery]:
        """Gives the gallery before and after. An edit that changes nothing leaves undo as it is."""
        self.read(empty)  # so that a refusal leaves no folder or lock behind
        with self._lock():
            # A writer that was killed may have left a copy, with someone in it who must now go.
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            new = edit(old := self.read(empty))
            if new.removals != old.removals:
                (self.path / _UNDO).unlink(missing_ok=True)
                new = replace(new, previous=None, last_change="", is_undone=False)
                return old, self._write(new, new.people.ids)
            if new.has_same_content(old):
                if not any(new.people.pictures):
                    return old, old
                kept = replace(old, people=new.people)  # an older gallery gains its pictures
                return old, self._write(kept, None)
            files.write(self.path / _UNDO, _serialise(old), private=True)
            new = replace(new, previous=old.revision)
            return old, self._write(new, old.people.ids + new.people.ids)

    def undo(self, gallery: Gallery) -> Gallery:
        """The edit that takes back the last change. A second undo brings that change back."""
        if (before := self._read_previous(gallery)) is None:
            raise EditError("There is nothing to undo. Removing a person cannot be undone.")
        content = {name: getattr(before, name) for name in ("rate", *_GROUPS)}
        return replace(gallery, **content, is_undone=not gallery.is_undone)

    def has_trace_of(self, gallery: Gallery, name: str) -> bool:
        """Someone whose last photo was deleted is still there for undo."""
        now = FaceTable.concatenate([gallery.people, gallery.strangers])
        if now.has_name([name]).any():
            return True
        before = self._read_previous(gallery) or gallery
        then = FaceTable.concatenate([before.people, before.strangers])
        return bool((then.has_name([name]) & ~np.isin(then.digests, now.digests)).any())

    def remove(self, gallery: Gallery, names: Sequence[str]) -> Gallery:
        """The edit that cannot be undone. A stranger who was later enrolled goes too."""
        if not any(self.has_trace_of(gallery, name) for name in names):
            return gallery
        people, strangers = gallery.people, gallery.strangers
        gone = people.has_name(names)
        also = strangers.has_name(names) | strangers.same_people_as(people[gone])
        return replace(
            gallery, people=people[~gone], strangers=strangers[~also], removals=gallery.removals + 1
        )

    def _read_previous(self, gallery: Gallery) -> Gallery | None:
        with suppress(MuskoxError):  # a lost or damaged copy costs only the undo
            if (before := self._read_file(_UNDO)).revision == gallery.previous:
                return before
        return None

    def _read_file(self, name: str) -> Gallery:
        with self._open(name) as (file, header):
            scores = header["scores"] and StrangerScores.model_validate(header["scores"])
            people, strangers = (_read_faces(file, header, group) for group in _GROUPS)
            plain = {field: header[field] for field in _FIELDS}
            return Gallery(people=people, strangers=strangers, scores=scores, **plain)

    def _write(self, gallery: Gallery, photos: list[str] | None) -> Gallery:
        """Only the pictures of `photos` stay, or else all."""
        (self.path / _PICTURES).mkdir(0o700, exist_ok=True)
        for photo, picture in zip(gallery.people.ids, gallery.people.pictures, strict=True):
            if picture and not self.picture(photo).exists():
                files.write(self.picture(photo), picture, private=True)
        if photos is not None:
            for path in set((self.path / _PICTURES).iterdir()) - set(map(self.picture, photos)):
                if _PICTURE.fullmatch(path.name):  # and no file of the user's
                    path.unlink()
        gallery = replace(gallery, revision=secrets.token_hex(8))
        files.write(self.path / _FILE, _serialise(gallery), private=True)
        for folder in (self.path / _PICTURES, self.path):
            files.sync_folder(folder)  # or a power cut could bring back someone who was removed
        return gallery

    @contextmanager
    def _lock(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / _LOCK, timeout=_LOCK_SECONDS)
        with files.writing(self.path):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            try:
                with lock:
                    yield
            except filelock.Timeout:
                raise MuskoxError(
                    f"Another process has held {self.path} for {_LOCK_SECONDS} seconds. End it, "
                    "then try again."
                ) from None

    @contextmanager
    def _open(self, name: str = _FILE) -> Iterator[tuple[Any, dict[str, Any]]]:
        path = self.path / name
        try:
            with safetensors.safe_open(path, "np") as file:
                header = json.loads((file.metadata() or {})["muskox"])
                files.refuse_newer(path, header["format"], FORMAT)
                yield file, migrations.gallery(header)
        except MuskoxError:
            raise
        except (OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise MuskoxError(
                f"Cannot read {path}: {first_line(error)}. Restore it from a copy, or delete it "
                "and enrol everyone again."
            ) from error

    def _refuse_other_content(self) -> None:
        if self.path.is_file():
            raise MuskoxError(f"{self.path} is a file. Give --gallery a folder.")
        # Another writer may have made the gallery since we looked.
        if found := [name for name in files.occupants(self.path) if name not in _OWN]:
            raise MuskoxError(
                f"{self.path} is not a gallery, and holds other files ({some(found, 3)}). Give "
                "--gallery a new or empty folder."
            )


def is_gallery_picture(path: Path) -> bool:
    return path.parent.name == _PICTURES and (path.parent.parent / _FILE).exists()


def _read_faces(file: Any, header: dict[str, Any], group: str) -> FaceTable:
    names = np.array(header[group], object)
    columns = {name: np.array(file.get_tensor(f"{group}/{name}")) for name in _TENSORS}
    if any(len(column) != len(names) for column in columns.values()):
        raise ValueError("its names and embeddings do not agree")
    set_aside = np.isin(np.arange(len(names)), header["set_aside"] if group == "people" else [])
    return FaceTable(
        names, **columns, set_aside=set_aside, pictures=np.full(len(names), b"", object)
    )


def _serialise(gallery: Gallery) -> bytes:
    header: dict[str, Any] = {
        "format": FORMAT,
        "scores": gallery.scores and gallery.scores.model_dump(),
        "set_aside": np.flatnonzero(gallery.people.set_aside).tolist(),
    } | {field: getattr(gallery, field) for field in _FIELDS}
    tensors: dict[str, NDArray[Any]] = {}
    for group in _GROUPS:
        faces = getattr(gallery, group)
        header[group] = faces.names.tolist()
        tensors |= {f"{group}/{c}": np.ascontiguousarray(getattr(faces, c)) for c in _TENSORS}
    return safetensors.numpy.save(tensors, {"muskox": json.dumps(header)})
