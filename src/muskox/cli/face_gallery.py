"""The `muskox faces` commands that show and edit a gallery. They need no model."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from muskox.cli.export import format_row
from muskox.cli.flags import AsJson, argument, option
from muskox.errors import MuskoxError, counted, printable, suggestion

if TYPE_CHECKING:
    from muskox.faces.gallery.contents import Gallery
    from muskox.faces.gallery.folder import Edit, GalleryFolder
    from muskox.faces.matching.matcher import Matcher

GalleryPath = Annotated[Path, option("DIR", "The gallery's folder.")]
GALLERY = Path("gallery")
_Name = Annotated[str, argument("NAME", "An enrolled person.")]
_Ids = Annotated[list[str], argument("ID...", "From `muskox faces photos`.")]
_MOST_DOUBTS = 20  # that are printed


def list_people(gallery: GalleryPath = GALLERY, as_json: AsJson = False) -> None:
    """List the people in a gallery, and say how its threshold is set."""
    from muskox.faces.matching.matcher import Matcher

    matcher = Matcher((folder := open_folder(gallery)).read())
    if not as_json:
        print_gallery(matcher, folder)
        return
    content = {
        "people": matcher.gallery.photo_counts(),
        "model": matcher.gallery.model,
        "false_accepts": matcher.gallery.rate,
        "calibrated": matcher.calibrated,
    }
    print(json.dumps(content, indent=2))


def photos(name: _Name, gallery: GalleryPath = GALLERY) -> None:
    """List a person's photos: each one's id, its picture, and any doubt about it."""
    from muskox.faces.matching import doubts
    from muskox.faces.matching.matcher import Matcher

    content = (folder := open_folder(gallery)).read()
    name, rows = content.find_person(name)
    notes = {
        each.id: "set aside: " * each.is_set_aside + each.reason
        for each in doubts.list_doubts(Matcher(content))
        if each.name == name
    }
    for photo in content.people[rows].ids:
        picture = str(path) if (path := folder.picture(photo)).exists() else "(no picture)"
        print(format_row(photo, picture, notes.get(photo, "")).rstrip())


def confirm(name: _Name, ids: _Ids, gallery: GalleryPath = GALLERY) -> None:
    """Use photos that were set aside: they do show that person."""
    from muskox.faces.gallery import edits

    _apply(gallery, lambda old: edits.confirm(old, name, ids))


def delete(name: _Name, ids: _Ids, gallery: GalleryPath = GALLERY) -> None:
    """Delete some of a person's photos."""
    from muskox.faces.gallery import edits

    _apply(gallery, lambda old: edits.delete(old, name, ids))


def move(
    name: _Name,
    ids: _Ids,
    to: Annotated[str, option("NAME", "Whose they are. It may be a new name.")],
    gallery: GalleryPath = GALLERY,
) -> None:
    """Give some of a person's photos to another."""
    from muskox.faces.gallery import edits

    _apply(gallery, lambda old: edits.move(old, name, ids, to))


def rename(
    name: _Name,
    new: Annotated[str, typer.Argument(help="Their new name.")],
    gallery: GalleryPath = GALLERY,
) -> None:
    """Change a person's name."""
    from muskox.faces.gallery import edits

    _apply(gallery, lambda old: edits.rename(old, name, new))


def merge(
    name: _Name,
    into: Annotated[str, typer.Argument(help="The name that stays.")],
    gallery: GalleryPath = GALLERY,
) -> None:
    """Make two names one person."""
    from muskox.faces.gallery import edits

    _apply(gallery, lambda old: edits.merge(old, name, into))


def undo(gallery: GalleryPath = GALLERY) -> None:
    """Take back the last change. A second undo brings it back."""
    _apply(gallery, open_folder(gallery).undo)


def remove(
    names: Annotated[list[str], argument("NAME...", "The people to remove.")],
    gallery: GalleryPath = GALLERY,
) -> None:
    """Delete all that a gallery holds of people. It cannot be undone."""
    from muskox.faces.matching.matcher import Matcher

    def change(old: "Gallery") -> "Gallery":
        for name in names:
            if not folder.has_trace_of(old, name):
                enrolled = list(old.photo_counts())
                hint = suggestion(name, enrolled) if enrolled else "Nobody is enrolled."
                raise MuskoxError(f"'{name}' is not in {gallery}, so nobody was removed. {hint}")
        return folder.remove(old, names)

    _, saved = (folder := open_folder(gallery)).update(change)
    print(printable(f"Removed {', '.join(names)}."))
    print_warnings(Matcher(saved))  # too few may be left to set the threshold


COMMANDS = (photos, confirm, delete, move, rename, merge, undo, remove)


def open_folder(path: Path) -> "GalleryFolder":
    from muskox.faces.gallery.folder import GalleryFolder

    return GalleryFolder(path.expanduser())


def print_gallery(matcher: "Matcher", folder: "GalleryFolder") -> None:
    for name, count in matcher.gallery.photo_counts().items():
        print(format_row(name, counted(count, "photo")))
    if not len(matcher.gallery.people):
        print("Nobody is enrolled.")
    elif matcher.calibrated:
        print(matcher.calibration.explanation)
        recognised, tried = matcher.leave_one_out
        if tried:
            print(f"{recognised:,} of {tried:,} enrolled photos are recognised from the others.")
    print_warnings(matcher)
    _ask_about_doubts(matcher, folder)


def print_warnings(matcher: "Matcher") -> None:
    from muskox import events

    for warning in matcher.warnings():
        events.warn(warning)


def _ask_about_doubts(matcher: "Matcher", folder: "GalleryFolder") -> None:
    from muskox import events
    from muskox.faces.matching import doubts

    groups: dict[tuple[str, str], list[doubts.Doubt]] = {}
    for doubt in doubts.list_doubts(matcher):
        if doubt.is_set_aside:
            groups.setdefault((doubt.name, doubt.looks_like), []).append(doubt)
    counts = matcher.gallery.photo_counts()
    where = [] if folder.path == GALLERY else ["--gallery", str(folder.path)]
    for (name, other), group in list(groups.items())[:_MOST_DOUBTS]:
        which = shlex.join([name, *(doubt.id for doubt in group), *where])
        fix = f"move {which} --to {shlex.quote(other)}" if other else f"delete {which}"
        if other and len(group) == counts[name]:
            fix = shlex.join(["merge", name, other, *where])
        events.warn(
            f"Set aside {counted(len(group), 'photo')} of {name}, as {folder.picture(group[0].id)} "
            f"{group[0].reason}. Is it {name}?\n  Yes: muskox faces confirm {which}\n"
            f"  No:  muskox faces {fix}"
        )


def _apply(gallery: Path, edit: "Edit") -> None:
    from muskox.faces.gallery import edits
    from muskox.faces.matching.matcher import Matcher

    old, new = (folder := open_folder(gallery)).update(edit)
    print(printable(edits.describe(old, new)))
    print_warnings(matcher := Matcher(new))
    _ask_about_doubts(matcher, folder)
