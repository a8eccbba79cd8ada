"""`data.group`: the patient or person whom each picture in a folder shows."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from muskox.config.values import AUTO
from muskox.data import class_names
from muskox.data.decoders import dicom
from muskox.data.readers.folder.file_tree import Names
from muskox.data.readers.folder.index import Column, Index
from muskox.data.readers.tables import manifest
from muskox.data.request import Request
from muskox.errors import MuskoxError, counted
from muskox.events import note, warn

# P001_left.png and person12_virus_3.jpeg; then ann_0.png. Each with how many names, for each class,
# it takes to suggest groups: the second also finds train_cat_1.png.
_USUAL = {r"^(.*?\d+)[-_ ]": 1, r"^(.*)[-_ ]": 3}
_FEWEST = 4


def is_by_folder(setting: str) -> bool:
    return setting.isdecimal() or setting.lower() == "folder"


def assign(index: Index, request: Request) -> None:
    if request.group == "none" or index.grouped_by:
        pass
    elif request.group != AUTO:
        _fill(index, *_parse_rule(request.group))
    else:
        _guess(index)
    if index.grouped_by:
        _report(index)


def _guess(index: Index) -> None:
    if _group_by_dicom_tags(index):
        return
    level, count = _find_group_level(index)
    if count and index.tables:
        for row in index.used.tolist():
            index.groups[row] = next(iter(_inner_folders(index, row)[level:]), None)
        index.grouped_by = f"folders such as {index.groups.names[0]}"
    elif count:
        _warn(f"{count:,} folders within the classes hold the pictures", "folder")
    elif column := index.likely_groups:
        _warn(f"Many values of the column {column} each come several times", f"'{column}'")
    else:
        _warn_if_names_suggest_groups(index)


def _group_by_dicom_tags(index: Index) -> bool:
    """Anonymising often gives every file one id, or none."""
    patients, root = Column(len(index.parts)), index.listing.root
    for row in index.used.tolist():
        if dicom.may_be(path := index.listing.pictures[row]):
            patients[row] = dicom.patient(root / path)
    if len(patients.names) >= max(_FEWEST, 1 + len(index.labels.names)):
        index.groups, index.grouped_by = patients, "DICOM's PatientID"
    return bool(index.grouped_by)


def _parse_rule(setting: str) -> tuple[str, Callable[[Names], str | None]]:
    if setting.lower() == "folder":
        return "each picture's folder", lambda names: names[-2] if len(names) > 1 else None
    if setting.isdecimal() and (level := int(setting)):
        return f"folder level {level}", lambda n: n[level - 1] if len(n) > level else None
    if re.fullmatch(r"[\w -]*", setting):
        raise MuskoxError(
            f"data.group is '{setting}', and no table of labels has such a column. Give a column, "
            "'folder', a folder level counted from 1, or a pattern such as '(P\\d+)_'."
        )
    try:
        pattern = re.compile(setting)
    except (re.error, OverflowError) as error:
        raise MuskoxError(
            f"data.group is not a regular expression: {error}. Write it like '(P\\d+)_'."
        ) from None

    def matched(names: Names) -> str | None:
        found = pattern.search("/".join(names) if "/" in setting else names[-1])
        return found[min(1, pattern.groups)] if found else None

    return f"the pattern {setting}", matched


def _fill(index: Index, words: str, group_of: Callable[[Names], str | None]) -> None:
    for row in index.used.tolist():
        index.groups[row] = group_of(index.listing.names(row))
    index.grouped_by = words


def _report(index: Index) -> None:
    used = index.used
    if len(lone := used[index.groups.codes[used] < 0]):
        example = "/".join(index.listing.names(int(lone[0])))
        text = f"{index.grouped_by} gives no group for {counted(len(lone), 'picture')}"
        if len(lone) == len(used):
            raise MuskoxError(f"data.group: {text}, such as {example}. Change it, or set none.")
        warn(f"data.group: {text}, such as {example}. Each of those stands alone.")
    count = len(index.groups.among(used))
    note(f"Found {counted(count, 'group')}, by {index.grouped_by}. A split keeps each on one side.")


def _inner_folders(index: Index, row: int) -> list[str]:
    """Those that name no part, site or class."""
    taken = {class_names.fold_case(name or "") for name in (index.labels[row], index.sites[row])}
    folders = manifest.split_off_part(index.listing.names(row)[:-1])[1]
    return [name for name in folders if class_names.fold_case(name) not in taken]


def _find_group_level(index: Index) -> tuple[int, int]:
    """The outermost of those that looks like patients, and how many it has. A study lies within."""
    levels: dict[int, dict[str, int]] = {}  # each folder's label, or -1 for several
    inside: Counter[int] = Counter()
    for row in index.used.tolist():
        label = int(index.labels.codes[row])
        for level, name in enumerate(_inner_folders(index, row)):
            labels = levels.setdefault(level, {})
            labels[name] = label if labels.get(name, label) == label else -1
            inside[level] += 1
    for level, labels in levels.items():
        fewest = manifest.MANY_FOLDERS if -1 in labels.values() else _FEWEST
        is_many = len(labels) >= max(fewest, 1 + len(index.labels.names))
        if is_many and 2 * inside[level] > len(index.used):
            return level, len(labels)
    return 0, 0


def _warn_if_names_suggest_groups(index: Index) -> None:
    used = index.used
    classes = len(np.unique(index.labels.codes[used]))
    for pattern, for_each_class in _USUAL.items():
        group_of = _parse_rule(pattern)[1]
        sizes = Counter(group_of(index.listing.names(row)) for row in used.tolist())
        shared = {name: size for name, size in sizes.items() if name and size > 1}
        is_many = len(shared) >= max(_FEWEST, 1 + for_each_class * classes)
        if is_many and 2 * sum(shared.values()) >= len(used):
            sign = f"{len(shared):,} names such as {min(shared)} each begin several files"
            _warn(sign, f"'{pattern}'")
            return


def _warn(sign: str, setting: str) -> None:
    warn(
        f"{sign}. If each is a patient or a person, the test images will share them with training, "
        f"and the figures will be too high. Set data.group={setting} to keep each on one side, or "
        "data.group=none if they are unrelated."
    )
