"""Which labels are one class, and the order of the classes. It needs no PyTorch."""

import re
from collections.abc import Collection, Iterable, Sequence

from muskox.errors import MuskoxError, counted, some, suggestion
from muskox.events import note, warn

ONE_LABEL = "An image has one label here"
_NO_LABEL = {"", "-1", "unknown", "unlabeled", "unlabelled"}


def fold_case(name: str) -> str:
    """The same for every spelling of a class. In a set of letters, A and a are two."""
    name = name.strip()
    return name.casefold() if len(name) > 1 else name


def merge_spellings(names: Iterable[str]) -> dict[str, str]:
    """The name that stands for each of these. Any site would pick the same from them."""
    kinds: dict[str, list[str]] = {}
    for name in sorted(set(names)):
        kinds.setdefault(fold_case(name), []).append(name)
    if alike := [" and ".join(map(repr, each)) for each in kinds.values() if len(each) > 1]:
        note(f"Read as one class: {some(alike)}.")
    return {name: max(n.strip() for n in each) for each in kinds.values() for name in each}


def sort_classes(names: Iterable[str]) -> list[str]:
    """Numbers go by their value, so that the label 10 is the output 10."""
    found = sorted(set(names))
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", name) for name in found)
    return sorted(found, key=float) if are_numbers else found


def positions(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Where each name is among the classes, or -1. An exact match goes first."""
    near = {fold_case(name): index for index, name in enumerate(classes)}
    exact = {name: index for index, name in enumerate(classes)}
    return [exact.get(name, near.get(fold_case(name), -1)) for name in names]


def find_placeholders(held_out: Iterable[str], trained: Collection[str]) -> set[str]:
    """Labels such as -1, which stand for none where no training image has them."""
    found = {name for name in held_out if name.casefold() in _NO_LABEL and name not in trained}
    return found if trained else found & {"", "-1"}


def warn_of_unlabelled(count: int) -> None:
    warn(
        f"Left out {counted(count, 'test image')} without a label. Where that leaves none, test "
        "images are held out from the training images."
    )


def strip_aliases(entries: Sequence[str]) -> list[str]:
    """The classes in `data.classes`, whose entries are NAME|ALIAS|ALIAS."""
    return [entry.partition("|")[0].strip() for entry in entries]


def add_aliases(agreed: Sequence[str], own: Sequence[str]) -> list[str]:
    """The agreed entries, each with the spellings that a site's own list adds."""
    entries = list(agreed or own)
    for entry, place in zip(
        own, positions(strip_aliases(own), strip_aliases(entries)), strict=True
    ):
        if agreed and place >= 0:
            entries[place] += f"|{entry}"
    return entries


def match_list(names: Sequence[str], entries: Sequence[str]) -> list[int]:
    """`positions` in `data.classes`, with a warning about those that it lacks."""
    pairs = [(alias, n) for n, entry in enumerate(entries) for alias in entry.split("|")]
    aliases, owners = [alias.strip() for alias, _ in pairs], [*(n for _, n in pairs), -1]
    found = [owners[place] for place in positions(names, aliases)]
    if others := [name for name, index in zip(names, found, strict=True) if index < 0]:
        lacks = f"data.classes lacks {some(others)}. {suggestion(others[0], aliases)}"
        if len(others) == len(names):
            raise MuskoxError(f"{lacks} That leaves no image.")
        warn(f"{lacks} Their images are left out.")
    return found
