"""Working out which class, part and site each file in a folder belongs to."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from muskox.data.images import Part
from muskox.data.pictures import SUFFIXES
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
_PARTS = {
    **dict.fromkeys(("train", "training"), Part.TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), Part.VALIDATION),
    **dict.fromkeys(("test", "testing"), Part.TEST),
}

Names = tuple[str, ...]


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str
    part: Part
    site: str | None


def scan(root: Path, split: str) -> list[Entry]:
    """Reads `[SITE/][train|val|test/]CLASS/...`, in an order that is the same on any system."""
    files = _pictures(root)
    by_site = split == "folders"
    parted = _parted(files, by_site)
    entries, loose = [], []
    for names, path in files:
        if entry := _place(names, path, by_site, parted):
            entries.append(entry)
        else:
            loose.append("/".join(names))
    layout = "SITE/CLASS/picture" if by_site else "CLASS/picture or train/CLASS/picture"
    if not entries:
        raise MuskoxError(f"No picture in {root} is in a class folder. Arrange them as {layout}.")
    if loose:
        warn(f"Left out {len(loose):,} pictures that are not laid out as {layout}: {some(loose)}.")
    if split == "auto":
        _refuse_unclear_nesting(root, files, parted)
    return entries


def _pictures(root: Path) -> list[tuple[Names, Path]]:
    pictures: list[tuple[Names, Path]] = []
    others: Counter[str] = Counter()
    for count, (names, path) in enumerate(_walk(root, (), frozenset())):
        if count == MAX_FILES:
            raise MuskoxError(
                f"{root} holds over {MAX_FILES:,} files, the limit. Use a part of it."
            )
        if path.suffix.lower() in SUFFIXES:
            pictures.append((names, path))
        else:
            others[path.suffix.lower() or "no suffix"] += 1
    ignored = some([f"{count:,} {suffix}" for suffix, count in others.most_common()])
    if not pictures:
        found = f", only other files ({ignored})" if others else ""
        raise MuskoxError(
            f"{root} holds no pictures{found}. Give a folder with one subfolder of JPEG or PNG "
            "files for each class."
        )
    if others:
        note(f"Ignored files that are not pictures: {ignored}.")
    return sorted(pictures)


def _walk(folder: Path, names: Names, above: frozenset[Path]) -> Iterator[tuple[Names, Path]]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    if len(names) > MAX_DEPTH:
        raise MuskoxError(f"{folder} is nested past the limit of {MAX_DEPTH} folders. Flatten it.")
    try:
        with os.scandir(folder) as listing:
            children = list(listing)
    except OSError as error:
        raise MuskoxError(
            f"Cannot list {folder}: {error.strerror}. Check its permissions."
        ) from None
    for child in children:
        if child.name.startswith(".") or child.name.lower() in _CLUTTER:
            continue
        name = unicodedata.normalize(
            "NFC", os.fsencode(child.name).decode(errors="backslashreplace")
        )
        if child.is_dir():
            yield from _walk(Path(child), (*names, name), above | {real})
        elif child.is_file() or not Path(child).exists():  # a broken link is reported when read
            yield (*names, name), Path(child)


def _parted(files: list[tuple[Names, Path]], by_site: bool) -> set[Names]:
    """The folders that are divided into train and test. A class may be called "train" too."""
    children: dict[Names, set[str]] = {}
    divided = set()
    for names, _ in files:
        for depth in range(min(1 + by_site, len(names) - 1)):
            children.setdefault(names[:depth], set()).add(names[depth].lower())
            if names[depth].lower() in _PARTS and len(names) > depth + 2:
                divided.add(names[:depth])
    return {
        folder
        for folder in divided
        if len({_PARTS[name] for name in children[folder] if name in _PARTS}) > 1
        or children[folder] <= _PARTS.keys()
        or (by_site and not folder)
    }


def _place(names: Names, path: Path, by_site: bool, parted: set[Names]) -> Entry | None:
    folders, part, site = list(names[:-1]), Part.TRAIN, None
    if () in parted and folders:
        if folders[0].lower() in _PARTS:
            part = _PARTS[folders.pop(0).lower()]
        elif not by_site:
            return None
    # A test folder beside the sites may hold classes directly.
    if by_site and folders and (part == Part.TRAIN or len(folders) > 1):
        site = folders.pop(0)
        if (site,) in parted and folders:
            if folders[0].lower() not in _PARTS:
                return None
            part = _PARTS[folders.pop(0).lower()]
    return Entry(path, folders[0], part, site) if folders else None


def _refuse_unclear_nesting(
    root: Path, files: list[tuple[Names, Path]], parted: set[Names]
) -> None:
    """Sites read as classes would train without complaint, and learn the wrong thing."""
    paths = [names for names, _ in files if len(names) > 1]
    if parted:
        paths = [names[1:] for names in paths if _PARTS.get(names[0].lower()) == Part.TRAIN]
    pairs = {names[:2] for names in paths if len(names) > 2}
    if not pairs or 2 * sum(len(names) > 2 for names in paths) < len(paths):
        return
    outer = sorted({first for first, _ in pairs})
    if len({names[0] for names in paths}) == 1 and not parted:
        raise MuskoxError(f"{root} holds just one folder. Did you mean --data {root / outer[0]}?")
    if len(pairs) > len(outer):
        raise MuskoxError(
            f"In {root}, the folders {some(outer, 3)} hold further folders, so they could be sites "
            "or classes. Set data.split=folders if each is a site, or data.split=dirichlet (or "
            "iid) if each is a class."
        )
