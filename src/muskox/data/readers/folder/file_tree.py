"""Finding the pictures below a folder, among the clutter. It needs no PyTorch."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from muskox.data.decoders import dicom
from muskox.data.decoders.image_files import SUFFIXES
from muskox.errors import MuskoxError, some
from muskox.events import note, warn

MAX_FILES = 5_000_000
MAX_DEPTH = 32
_CLUTTER = {
    "@eadir",
    "__macosx",
    "__pycache__",
    "$recycle.bin",
    "#recycle",
    "@recycle",
    "lost+found",
    "@__thumb",
    "system volume information",
    "thumbs.db",
    "desktop.ini",
}

_HIDDEN_LITTER = re.compile(
    r"\.([@_]|appledouble|cache|dvc|git|hg$|ipynb|picasa|spotlight|stversions|svn|sync|temp|thumb"
    r"|trash|venv)"
)
_NAMED = 1000
_TABLES, _TABLE_DEPTH = {".csv", ".tsv"}, 3

Names = tuple[str, ...]


@dataclass
class Listing:
    """Paths below `root`, with / between their parts. Strings keep a million small."""

    root: Path
    pictures: list[str] = field(default_factory=list)  # in an order that is the same anywhere
    tables: list[str] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)  # by suffix
    first_others: list[str] = field(default_factory=list)

    def names(self, row: int) -> Names:
        return tuple(normalise(self.pictures[row]).split("/"))

    def __iter__(self) -> Iterator[Names]:
        return map(self.names, range(len(self.pictures)))


def normalise(path: str) -> str:
    """In NFC, with bytes that are not UTF-8 spelt out."""
    if path.isascii():
        return path
    return unicodedata.normalize("NFC", os.fsencode(path).decode(errors="backslashreplace"))


def sort_key(path: str) -> str:
    """A key under which a folder's files lie together."""
    return normalise(path).replace("/", "\0")


def pictures_in(root: Path) -> list[tuple[Names, Path]]:
    """Each picture's names below `root`, and its path."""
    found = list_files(root, scans=False)
    return [(names, root / path) for names, path in zip(found, found.pictures, strict=True)]


def list_files(root: Path, *, scans: bool) -> Listing:
    """With `scans`, DICOM files count as pictures."""
    found, hidden = Listing(root), list[str]()
    for count, path in enumerate(_walk(root, "", frozenset(), hidden)):
        if count == MAX_FILES:
            raise MuskoxError(
                f"{root} holds over {MAX_FILES:,} files, the limit. Use a part of it."
            )
        if _suffix(path) in SUFFIXES or (scans and dicom.is_dicom(root / path)):
            found.pictures.append(path)
        elif _suffix(path) in _TABLES and path.count("/") < _TABLE_DEPTH:
            found.tables.append(path)
        else:
            found.others[_suffix(path) or "no suffix"] += 1
            found.first_others += [path] * (len(found.first_others) < _NAMED)
    if hidden:
        warn(
            f"Left out {some(sorted(hidden))} in {root}: a folder whose name starts with a dot is "
            "hidden. Rename it to use its pictures."
        )
    ignored = some([f"{count:,} {suffix}" for suffix, count in found.others.most_common()])
    if not found.pictures:
        others = f", only other files ({ignored})" if ignored else ""
        table = f" If {min(found.tables)} holds pixels, give that file." if found.tables else ""
        raise MuskoxError(
            f"{root} holds no pictures{others}. Give a folder with one subfolder of JPEG or PNG "
            f"files for each class.{table}"
        )
    if ignored:
        note(f"Ignored files that are not pictures: {ignored}.")
    found.pictures.sort(key=lambda path: path.replace("/", "\0"))
    found.pictures.sort(key=sort_key)
    found.tables.sort()
    return found


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122  # a Path takes ten times as long


def _walk(folder: Path, prefix: str, above: frozenset[Path], hidden: list[str]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    if len(above) > MAX_DEPTH:
        raise MuskoxError(f"{folder} is nested past the limit of {MAX_DEPTH} folders. Flatten it.")
    try:
        with os.scandir(folder) as children:
            for child in children:
                name = child.name
                if name.lower() in _CLUTTER or _HIDDEN_LITTER.match(name.lower()):
                    continue
                if name.startswith("."):
                    if child.is_dir() and _holds_pictures(Path(child)):
                        hidden.append(normalise(prefix + name))
                elif child.is_dir():
                    yield from _walk(Path(child), f"{prefix}{name}/", above | {real}, hidden)
                elif child.is_file() or not Path(child).exists():  # a broken link is reported later
                    yield prefix + name
    except OSError as error:
        raise MuskoxError(
            f"Cannot list {folder}: {error.strerror}. Check its permissions."
        ) from None


def _holds_pictures(folder: Path) -> bool:
    names = (name for _, _, files in islice(os.walk(folder), 20) for name in files)
    return any(_suffix(name) in SUFFIXES for name in names)
