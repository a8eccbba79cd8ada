"""The changes that people make, each from a gallery to the next, with a sentence that tells it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from muskox.errors import counted, some
from muskox.faces.gallery.contents import MAX_FACES, MAX_PEOPLE, Gallery
from muskox.faces.gallery.faces import EditError, FaceTable, Rows, check_name
from muskox.faces.matching import doubts


def add(gallery: Gallery, faces: FaceTable, confirmed: Rows | bool = False) -> Gallery:
    """A photo that may be someone else is set aside, unless it is `confirmed`."""
    old = gallery.people
    faces = faces.with_digests_from(gallery.strangers).with_digests_from(old)
    people = FaceTable.concatenate([old, faces]).without_duplicates()
    _check_limits(people)
    is_new, sure = np.arange(len(people)) >= len(old), faces[np.full(len(faces), confirmed)]
    is_sure = np.isin(people.digests, sure.digests) & people.has_name([*sure.names])
    people = replace(people, set_aside=people.set_aside & ~is_sure)
    people = doubts.set_aside(replace(gallery, people=people), is_new & ~is_sure)
    if is_new.any():
        names = some([*dict.fromkeys(people.names[is_new])], 3)
        return _changed(gallery, people, f"Added {_count(is_new)} to {names}")
    if (freed := old.set_aside & is_sure).any():
        return _changed(gallery, people, f"Confirmed {_count(freed)} of {people.names[freed][0]}")
    return replace(gallery, people=people)  # which may have gained pictures


def confirm(gallery: Gallery, name: str, ids: Sequence[str]) -> Gallery:
    name, rows = gallery.find_photos(name, ids)
    people = replace(gallery.people, set_aside=gallery.people.set_aside & ~rows)
    return _changed(gallery, people, f"Confirmed {_count(rows)} of {name}")


def delete(gallery: Gallery, name: str, ids: Sequence[str]) -> Gallery:
    name, rows = gallery.find_photos(name, ids)
    return _changed(gallery, gallery.people[~rows], f"Deleted {_count(rows)} of {name}")


def move(gallery: Gallery, name: str, ids: Sequence[str], to: str) -> Gallery:
    name, rows = gallery.find_photos(name, ids)
    if gallery.people[rows].has_name([to := check_name(to)]).any():
        raise EditError(f"That is {name}'s already. Choose someone else.")
    moved = _give(gallery, rows, to, rows)
    return _changed(gallery, moved, f"Moved {_count(rows)} from {name} to {moved.spell(to)}")


def merge(gallery: Gallery, name: str, into: str) -> Gallery:
    (name, rows), (into, _) = gallery.find_person(name), gallery.find_person(into)
    if name == into:
        raise EditError(f"{name} is one person already. Choose someone else.")
    merged = _give(gallery, rows, into, rows & gallery.people.set_aside)
    return _changed(gallery, merged, f"Merged {name} into {into}")


def rename(gallery: Gallery, name: str, to: str) -> Gallery:
    (name, rows), to = gallery.find_person(name), check_name(to)
    if gallery.people[~rows].has_name([to]).any():
        raise EditError(f"There is already someone called {to}. If they are {name}, merge the two.")
    return _changed(gallery, gallery.people.renamed(rows, to), f"Renamed {name} to {to}")


def describe(old: Gallery, new: Gallery) -> str:
    if new.has_same_content(old):
        return "Nothing changed."
    return f"Undone: {new.last_change}" if new.is_undone else new.last_change


def _give(gallery: Gallery, rows: Rows, to: str, judged: Rows) -> FaceTable:
    """The `judged` photos are looked at again, under their new name."""
    given = gallery.people.renamed(rows, to)
    given = replace(given, set_aside=given.set_aside & ~rows)[rows]
    return add(replace(gallery, people=gallery.people[~rows]), given, ~judged[rows]).people


def _changed(gallery: Gallery, people: FaceTable, sentence: str) -> Gallery:
    return replace(gallery, people=people, last_change=f"{sentence}.", is_undone=False)


def _count(rows: Rows) -> str:
    return counted(int(rows.sum()), "photo")


def _check_limits(faces: FaceTable) -> None:
    if len(faces) > MAX_FACES:
        raise EditError(
            f"That makes {len(faces):,} faces, past the limit of {MAX_FACES:,}. Use fewer photos "
            "of each person."
        )
    if (people := len(set(faces.names))) > MAX_PEOPLE:
        raise EditError(
            f"That makes {people:,} people, past the limit of {MAX_PEOPLE:,}. Add fewer."
        )
