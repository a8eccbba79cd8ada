"""Finding the pictures below a folder, among the clutter. It needs no PyTorch."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from muskox.data.decoders import dicom
from muskox.data.decoders.image_files import SUFFIXES, UNREAD
from muskox.errors import MuskoxError, some
from muskox.events import note, warn

MAX_FILES, MAX_DEPTH = 5_000_000, 32
_CLUTTER = re.compile(
    r"(@eadir|__macosx|__pycache__|[$#@]recycle(\.bin)?|lost\+found|@__thumb|thumbs\.db|desktop\.ini"
    r"|system volume information|dicomdir|contact-sheet\.html)$|~\$|\.([@_]|appledouble|cache|dvc"
    r"|git|hg$|ipynb|picasa|spotlight|stversions|svn|sync|temp|thumb|trash|venv)"
)
SPREADSHEETS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
TABLES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", *SPREADSHEETS}
UNREAD_TABLES = ("sv.gz", "sv.zip", ".numbers", ".feather", ".sav", ".dta", ".db", ".sqlite")
ANY_TABLES = (*TABLES, *UNREAD_TABLES)
# These are not read, and may name the pictures.
DOCUMENTS = (".json", ".xml", ".yaml", ".yml", ".pkl", ".pickle", ".md", ".arff", ".manifest")
_MAY_BE_TABLES = {*DOCUMENTS, ".txt", ".tab", ".psv", ".dat", ".data", ".lst", ".list", ".html", ""}
NAMED_FOR_LABELS = re.compile(r"(?i)label|ground.?truth|^(y|gt|targets?)[_.]")
_SIGNATURES = re.compile(dicom.SIGNATURE.pattern + rb"|\xff\xd8\xff|\x89PNG")
_MASK = r"ma?sks?|seg|segmentations?|gt|ground.?truth|labels?|anno(tations?)?|superpixels|overlays?"
_MASK += "|rois?|lesion|contours?|trimaps?|heatmaps?|thumb(nail)?s?|manual[12]|binary|matte"
_MASK_WORDS = re.compile(rf"(?<![a-z])({_MASK})(?![a-z])[^/]*$|(^|/)({_MASK})/|[-_ ]masks/")
_ROLES = "images?|imgs?|scans?|frames?|raw|originals?|inputs?|ct|mri"
_ROLE_WORDS = re.compile(rf"(?<![a-z])({_MASK}|{_ROLES})(?![a-z])|\.\w+$|[\W_]")
_KIND_OF_MASK = re.compile(r"(?<=mask)_\d+|(?<=\d.)[a-z]+.(?=mask)|[a-z]+.(?=masks/)")  # lung_mask

Names = tuple[str, ...]


@dataclass
class Listing:
    """Paths below `root`, with / between their parts. Strings keep a million small."""

    root: Path
    pictures: list[str] = field(default_factory=list)  # in an order that is the same anywhere
    others: list[str] = field(default_factory=list)

    def find_texts(self) -> tuple[list[Path], list[Path]]:
        """The files that may be tables, and those that are one picture's own notes."""
        tables, notes = list[Path](), list[Path]()
        stems = {Path(picture).stem for picture in self.pictures} if self.others else set()
        for other in self.others:
            name, is_near = (path := self.root / other).name.lower(), other.count("/") < 3
            is_text = _suffix(name) in _MAY_BE_TABLES or NAMED_FOR_LABELS.search(name)
            is_table = name.endswith(ANY_TABLES)
            if path.stem in stems and (is_text or (is_table and not is_near)):
                notes.append(path)
            elif is_table or (is_text and (is_near or len(self.others) < 100)) or "label" in name:
                tables.append(path)
        return tables, notes

    def drop_masks(self) -> list[str]:
        """Takes out a_mask.png where there is an a.png, and masks/a.png beside images/a.png."""
        masks = {path for path in self.pictures if _MASK_WORDS.search(path.lower())}
        own = {_ROLE_WORDS.sub("", p.lower()) for p in self.pictures if masks and p not in masks}
        forms = {path: (path.lower(), _KIND_OF_MASK.sub("", path.lower())) for path in masks}
        masks = {path for path in masks if any(_ROLE_WORDS.sub("", f) in own for f in forms[path])}
        self.pictures = [path for path in self.pictures if path not in masks]
        return sorted(masks)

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
    """With `scans`, DICOM files count, as do those with no suffix or no decoder."""
    found, hidden = Listing(root), list[str]()
    for count, path in enumerate(_walk(root, "", frozenset(), hidden)):
        if count == MAX_FILES:
            raise MuskoxError(f"{root} is past the limit of {MAX_FILES:,} files. Use a part of it.")
        is_picture = _suffix(path) in SUFFIXES or (scans and _is_scan(root, path))
        (found.pictures if is_picture else found.others).append(path)
    if hidden:
        warn(f"Left out {some(sorted(hidden))} in {root}, which a dot hides. Rename it to use it.")
    if unread := [path for path in found.others if scans and path.lower().endswith(UNREAD)]:
        stems = {_stem(path) for path in found.pictures}  # cameras save RAW and JPEG
        found.pictures += (alone := {path for path in unread if _stem(path) not in stems})
        found.others = [path for path in found.others if path not in alone]
    found.others.sort()
    if not found.pictures:
        others = f", only {some(found.others, 3)}" * bool(found.others)
        raise MuskoxError(
            f"{root} holds no pictures{others}. Give a folder with one subfolder of JPEG or PNG "
            "files for each class, or a CSV that holds pixels."
        )
    kinds = Counter(_suffix(path) or "no suffix" for path in found.others).most_common()
    if ignored := [f"{count:,} {kind}" for kind, count in kinds if kind not in TABLES | {".txt"}]:
        note(f"Ignored files that are not pictures: {some(ignored)}.")
    found.pictures.sort(key=lambda path: (sort_key(path), path.replace("/", "\0")))
    return found


def _stem(path: str) -> str:
    return path.removesuffix(".gz").rpartition(".")[0]


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122  # a Path takes ten times as long


def _is_scan(root: Path, path: str) -> bool:
    is_named = _suffix(path) in dicom.SUFFIXES
    if not is_named and (dicom.may_be(path) or re.search(r"\.(jpe?g|png)[^./]+$", path)):
        with suppress(OSError), (root / path).open("rb") as file:
            return bool(_SIGNATURES.match(file.read(132)))
    return is_named


def _walk(folder: Path, prefix: str, above: frozenset[Path], hidden: list[str]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    if len(above) > MAX_DEPTH:
        raise MuskoxError(f"{folder} is nested past the limit of {MAX_DEPTH} folders. Flatten it.")
    try:
        with os.scandir(folder) as children:
            for child in children:
                name = child.name
                if _CLUTTER.match(name.lower()):
                    continue
                if name.startswith("."):
                    if child.is_dir() and holds_pictures(Path(child)):
                        hidden.append(normalise(prefix + name))
                elif child.is_dir():
                    yield from _walk(Path(child), f"{prefix}{name}/", above | {real}, hidden)
                elif child.is_file() or not Path(child).exists():  # a broken link is reported later
                    yield prefix + name
    except OSError as error:
        raise MuskoxError(f"Cannot list {folder}: {error.strerror}. Allow access.") from None


def holds_pictures(folder: Path) -> bool:
    names = (name for _, _, files in islice(os.walk(folder), 20) for name in files)
    return any(_suffix(name) in SUFFIXES for name in names)
