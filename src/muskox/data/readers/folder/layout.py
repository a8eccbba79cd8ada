"""Working out which class, part and site each file in a folder belongs to."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from muskox.config.values import UNLABELLED
from muskox.data import class_names
from muskox.data.images import Part
from muskox.data.readers.folder import groups
from muskox.data.readers.folder.file_tree import Listing, Names
from muskox.data.readers.folder.index import Index
from muskox.data.readers.tables import columns, csv_file, manifest
from muskox.data.readers.tables.columns import PARTS
from muskox.data.request import Request
from muskox.errors import MuskoxError, some
from muskox.events import warn

_TINY_IMAGENET = "val/val_annotations.txt"


def build_index(listing: Listing, request: Request) -> Index:
    if not request.labelled:
        return _index_unlabelled(listing, request.split == "folders")
    index = manifest.read(listing, request) or _index_by_folders(listing, request)
    _drop_placeholders(index)
    groups.assign(index, request)
    return index


def _index_by_folders(listing: Listing, request: Request) -> Index:
    """Reads `[SITE/][train|val|test/]CLASS/...`."""
    index, by_site, root = Index(listing), request.split == "folders", listing.root
    level = int(request.group) if request.group.isdecimal() else 0

    def ungrouped(names: Names) -> Names:
        """A patient's folder may lie above the classes' folders."""
        return names[: level - 1] + names[level:] if 0 < level < len(names) - 1 else names

    with_parts, loose = _find_divided(map(ungrouped, listing), by_site), []
    for row, names in enumerate(listing):
        if placed := _locate(ungrouped(names), by_site, with_parts):
            index.labels[row], index.parts[row], index.sites[row] = placed
        else:
            loose.append("/".join(names))
    layout = "SITE/CLASS/picture" if by_site else "CLASS/picture or train/CLASS/picture"
    are_parts = all(columns.parse_part(name) is not None for name in index.labels.names)
    if not index.labels.names or are_parts:
        found = f" {some(index.labels.names)} are parts, not classes." * bool(index.labels.names)
        raise MuskoxError(
            f"No picture in {root} is in a class folder.{found} Arrange them as {layout}, or put a "
            "CSV with the columns file and label beside them."
        )
    if loose:
        warn(f"Left out {len(loose):,} pictures that are not laid out as {layout}: {some(loose)}.")
    if (root / _TINY_IMAGENET).is_file():
        _label_tiny_imagenet(index)
    elif not by_site and not groups.is_by_folder(request.group):
        _check_nesting(listing, with_parts, request.split)
    return index


def _index_unlabelled(listing: Listing, by_site: bool) -> Index:
    """Reads `[SITE/]...`. Nothing of the other folders' names is kept."""
    if by_site and (loose := [names[0] for names in listing if len(names) == 1]):
        raise MuskoxError(
            f"In {listing.root}, {some(loose)} are in no site's folder. Move them into one."
        )
    index = Index(listing)
    for row, names in enumerate(listing):
        index.labels[row], index.sites[row] = UNLABELLED, names[0] if by_site else None
    return index


def _label_tiny_imagenet(index: Index) -> None:
    """Its validation labels are in a table with no header, and its test images have none."""
    labels = {
        row[0]: row[1] for row in csv_file.rows(index.listing.root / _TINY_IMAGENET) if row[1:]
    }
    for row in np.flatnonzero(index.parts != Part.TRAIN).tolist():
        if index.labels[row] == "images":
            is_listed = index.parts[row] == Part.VALIDATION
            index.labels[row] = labels.get(index.listing.names(row)[-1], "") if is_listed else ""


def _drop_placeholders(index: Index) -> None:
    is_held = index.parts != Part.TRAIN
    trained, held = index.labels.among(~is_held), index.labels.among(is_held)
    blank = class_names.find_placeholders(held, trained)
    # test/images beside train/CLASS is packaging too.
    blank |= {"images"} & set(held) - set(trained) if trained else set()
    codes = [code for code, name in enumerate(index.labels.names) if name in blank]
    if count := int((dropped := np.isin(index.labels.codes, codes)).sum()):
        index.labels.codes[dropped] = -1
        class_names.warn_of_unlabelled(count)


def _find_divided(files: Iterable[Names], by_site: bool) -> set[Names]:
    """The folders that are divided into train and test. A class may be called "train" too."""
    children: dict[Names, set[str]] = {}
    divided = set()
    for names in files:
        for depth in range(min(1 + by_site, len(names) - 1)):
            children.setdefault(names[:depth], set()).add(names[depth].lower())
            if names[depth].lower() in PARTS and len(names) > depth + 2:
                divided.add(names[:depth])
    return {
        folder
        for folder in divided
        if len({PARTS[name] for name in children[folder] if name in PARTS}) > 1
        or children[folder] <= PARTS.keys()
        or (by_site and not folder)
    }


def _locate(
    names: Names, by_site: bool, with_parts: set[Names]
) -> tuple[str, Part, str | None] | None:
    folders, part, site = list(names[:-1]), Part.TRAIN, None
    if () in with_parts and folders:
        if folders[0].lower() in PARTS:
            part = PARTS[folders.pop(0).lower()]
        elif not by_site:
            return None
    # A test folder beside the sites may hold classes directly.
    if by_site and folders and (part == Part.TRAIN or len(folders) > 1):
        site = folders.pop(0)
        if (site,) in with_parts and folders:
            if folders[0].lower() not in PARTS:
                return None
            part = PARTS[folders.pop(0).lower()]
    return (folders[0], part, site) if folders else None


def _check_nesting(listing: Listing, with_parts: set[Names], split: str) -> None:
    """Sites read as classes would train without complaint, and learn the wrong thing."""
    root, has_parts = listing.root, bool(with_parts)
    counts = Counter(
        names[has_parts:-1][:2]
        for names in listing
        if len(names) > 1 and (not has_parts or PARTS.get(names[0].lower()) == Part.TRAIN)
    )
    pairs = {folders for folders in counts if len(folders) == 2}
    if not pairs or 2 * sum(counts[pair] for pair in pairs) < counts.total():
        return
    outer, inner = sorted({first for first, _ in pairs}), sorted({second for _, second in pairs})
    if split == "auto" and len({folders[:1] for folders in counts}) == 1 and not with_parts:
        raise MuskoxError(f"{root} holds just one folder. Did you mean --data {root / outer[0]}?")
    # One subfolder each is only packaging, unless some share its name and others do not.
    if len(pairs) == len(outer) and len(inner) in (1, len(outer)):
        return
    if split == "auto":
        raise MuskoxError(
            f"In {root}, the folders {some(outer, 3)} hold further folders, so they could be sites "
            "or classes. Set data.split=folders if each is a site, data.group=1 if each is a "
            "patient, data.group=2 if each is a class with a folder for each patient, "
            "or else data.split=dirichlet (or iid)."
        )
    warn(
        f"In {root}, the folders {some(outer, 3)} are read as the classes, though they hold "
        f"further folders ({some(inner, 3)}). If they are sites, set data.split=folders."
    )
