"""The gallery: a private folder with one file of embeddings. `docs/formats.md` has its format.

A change rewrites the whole file and renames it into place, under a lock. So a kill leaves the old
gallery or the new one, readers need no lock, and nothing of a removed person stays behind.
"""

import json
import secrets
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from muskox import files
from muskox.errors import MuskoxError, first_line, some
from muskox.faces.matching.stranger_scores import StrangerScores

FORMAT = 1
UNKNOWN = "unknown"
DEFAULT_RATE = 0.01
MAX_FACES = 20_000  # enrolled, and as many strangers
MAX_PEOPLE = 1_000
MAX_NAME = 200
_FILE, _LOCK = "gallery.safetensors", ".lock"
_LOCK_SECONDS = 60
_SAME_PHOTO, _BATCH = 1 - 1e-6, 256
_GROUPS = ("people", "strangers")


class EnrolmentError(MuskoxError):
    """A refusal whose message has no path in it, so that the server can pass it on."""


@dataclass(frozen=True)
class FaceTable:
    """A table with a row for each face. The gallery's file stores the columns by these names."""

    names: NDArray[np.object_]
    vectors: NDArray[np.float32]  # of unit length
    wobbles: NDArray[np.float32]  # how far a vector moves when its crop is nudged
    digests: NDArray[np.int64]  # of the crops, so that no photo counts twice
    trained: NDArray[np.bool_]  # whether the model has a class of that name

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: Any) -> "FaceTable":
        return FaceTable(*(getattr(self, column)[rows] for column in _COLUMNS))

    @staticmethod
    def concatenate(parts: Sequence["FaceTable"]) -> "FaceTable":
        parts = [part for part in parts if len(part)] or [NO_FACES]
        return FaceTable(*(np.concatenate([getattr(p, name) for p in parts]) for name in _COLUMNS))

    def has_name(self, names: Sequence[str]) -> NDArray[np.bool_]:
        wanted = set(map(name_key, names))
        return np.array([name_key(name) in wanted for name in self.names], bool)

    def same_people_as(self, others: "FaceTable") -> NDArray[np.bool_]:
        """By name, or by a photo in common."""
        return self.has_name([*others.names, *self.names[np.isin(self.digests, others.digests)]])

    def with_digests_from(self, stored: "FaceTable") -> "FaceTable":
        """A photo that is in `stored` takes its digest there: machines round crops differently."""
        digests = self.digests.copy()
        for first in range(0, len(self) if len(stored) else 0, _BATCH):
            cosines = self.vectors[first : first + _BATCH] @ stored.vectors.T
            (rows,) = np.nonzero(cosines.max(axis=1) > _SAME_PHOTO)
            digests[first + rows] = stored.digests[cosines[rows].argmax(axis=1)]
        return replace(self, digests=digests)

    def without_duplicates(self) -> "FaceTable":
        """Without repeated photos, and with each name as it was first spelt."""
        spelt: dict[str, str] = {}
        names = np.array([spelt.setdefault(name_key(name), name) for name in self.names], object)
        first: dict[tuple[str, int], int] = {}
        for row, identity in enumerate(zip(names, self.digests, strict=True)):
            first.setdefault(identity, row)
        return replace(self, names=names)[list(first.values())]


_COLUMNS = [field.name for field in fields(FaceTable)]
NO_FACES = FaceTable(
    np.empty(0, object),
    np.empty((0, 0), np.float32),
    np.empty(0, np.float32),
    np.empty(0, np.int64),
    np.empty(0, bool),
)


@dataclass(frozen=True)
class Gallery:
    model: str  # its fingerprint
    model_name: str
    rate: float = DEFAULT_RATE  # of false accepts
    people: FaceTable = NO_FACES
    strangers: FaceTable = NO_FACES
    # From the model's card.
    scores: StrangerScores | None = None
    threshold: float | None = None

    def photo_counts(self) -> dict[str, int]:
        """Of each enrolled person, in order of name."""
        return dict(sorted(Counter(self.people.names).items()))

    def with_faces(self, faces: FaceTable) -> "Gallery":
        faces = faces.with_digests_from(self.strangers).with_digests_from(self.people)
        people = FaceTable.concatenate([self.people, faces]).without_duplicates()
        _check_limits(people)
        return replace(self, people=people)

    def without_people(self, names: Sequence[str]) -> "Gallery":
        """A stranger who was later enrolled goes too, whatever name they had as a stranger."""
        gone = self.people.has_name(names)
        also = self.strangers.has_name(names) | self.strangers.same_people_as(self.people[gone])
        return replace(self, people=self.people[~gone], strangers=self.strangers[~also])


def _check_limits(faces: FaceTable) -> None:
    if len(faces) > MAX_FACES:
        raise EnrolmentError(
            f"That makes {len(faces):,} faces, past a gallery's limit of {MAX_FACES:,}. Use fewer "
            "photos of each person."
        )
    if (people := len(set(faces.names))) > MAX_PEOPLE:
        raise EnrolmentError(
            f"That makes {people:,} people, past a gallery's limit of {MAX_PEOPLE:,}. Enrol fewer."
        )


def name_key(name: str) -> str:
    """Names that differ only in case or spacing are one person. Double Take lowers the case."""
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def check_name(typed: str) -> str:
    name = unicodedata.normalize("NFC", typed.strip())
    if not 1 <= len(name) <= MAX_NAME:
        raise EnrolmentError(f"A name needs 1 to {MAX_NAME} characters, not {len(name):,}.")
    if any(unicodedata.category(c) in {"Cc", "Cs", "Zl", "Zp"} for c in name):
        raise EnrolmentError(f"The name {name!a} has a control character in it. Leave that out.")
    if name_key(name) == UNKNOWN:
        raise EnrolmentError(f"'{name}' is what a stranger is called. Choose another name.")
    return name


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

    def revision(self) -> str | None:
        """Differs after every change, and is cheap to read."""
        if not self.exists():
            return None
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
        with self._open() as (file, header):
            people, strangers = (_read_faces(file, header, group) for group in _GROUPS)
            scores = header.get("scores") and StrangerScores.model_validate(header["scores"])
            model, name, rate = header["model"], header["model_name"], header["rate"]
            found = Gallery(model, name, rate, people, strangers, scores, header.get("threshold"))
        if empty is not None and found.model != empty.model:
            raise MuskoxError(
                f"The gallery in {self.path} was made by another model: {found.model_name} with "
                f"fingerprint {found.model[:8]}, and this one has {empty.model[:8]}. Use that "
                "model, or enrol everyone again with a new --gallery."
            )
        if empty is not None and (empty.scores or empty.threshold is not None):
            return replace(found, scores=empty.scores, threshold=empty.threshold)
        return found

    def update(self, change: Callable[[Gallery], Gallery], empty: Gallery | None = None) -> Gallery:
        self.read(empty)  # so that a refusal leaves no folder or lock behind
        with self._lock():
            # A writer that was killed may have left a copy, with someone in it who must now go.
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            gallery = change(self.read(empty))
            files.write(self.path / _FILE, _serialise(gallery), private=True)
            files.sync_folder(self.path)  # or a power cut could bring back someone who was removed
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
    def _open(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        path = self.path / _FILE
        try:
            with safetensors.safe_open(path, "np") as file:
                header = json.loads((file.metadata() or {})["muskox"])
                files.refuse_newer(path, header["format"], FORMAT)
                yield file, header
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
        if found := [name for name in files.occupants(self.path) if name != _FILE]:
            raise MuskoxError(
                f"{self.path} is not a gallery, and holds other files ({some(found, 3)}). Give "
                "--gallery a new or empty folder."
            )


def _read_faces(file: Any, header: dict[str, Any], group: str) -> FaceTable:
    names = np.array(header[group], object)
    columns = [np.array(file.get_tensor(f"{group}/{column}")) for column in _COLUMNS[1:]]
    if any(len(column) != len(names) for column in columns):
        raise ValueError("its names and embeddings do not agree")
    return FaceTable(names, *columns)


def _serialise(gallery: Gallery) -> bytes:
    header: dict[str, Any] = {
        "format": FORMAT,
        "revision": secrets.token_hex(8),
        "model": gallery.model,
        "model_name": gallery.model_name,
        "rate": gallery.rate,
        "scores": gallery.scores and gallery.scores.model_dump(),
        "threshold": gallery.threshold,
    }
    tensors: dict[str, NDArray[Any]] = {}
    for group in _GROUPS:
        faces = getattr(gallery, group)
        header[group] = faces.names.tolist()
        tensors |= {f"{group}/{c}": np.ascontiguousarray(getattr(faces, c)) for c in _COLUMNS[1:]}
    return safetensors.numpy.save(tensors, {"muskox": json.dumps(header)})
