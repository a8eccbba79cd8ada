"""The `muskox faces` commands."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from muskox import extras
from muskox.cli import face_gallery
from muskox.cli.export import Pictures, format_row, print_results
from muskox.cli.face_gallery import GALLERY, GalleryPath, open_folder, print_gallery, print_warnings
from muskox.cli.face_models import ModelName, harden, measure, train
from muskox.cli.flags import ApiKey, AsJson, Host, Plugins, Port, argument, option
from muskox.cli.plain_app import PlainApp
from muskox.errors import MuskoxError, counted, printable

if TYPE_CHECKING:
    from muskox.faces.gallery.contents import Gallery

app = PlainApp(help="Recognise faces at a door.")

# A rate takes 1/rate photos of strangers, and a gallery holds at most 20,000.
_LOWEST_RATE, _HIGHEST_RATE = 1e-4, 0.1


@app.command()
def prepare(
    photos: Annotated[Path, typer.Argument(help="A folder with a subfolder for each person.")],
    out: Annotated[Path, option("DIR", "The folder for the crops.")],
) -> None:
    """Find, align and crop the faces in photos, ready for training."""
    extras.require("faces")

    from muskox import events
    from muskox.faces import crop_folder

    with events.shown(True):
        prepared = crop_folder.prepare(photos.expanduser(), out.expanduser())
    _print_left_out(prepared.left_out)
    total = prepared.crops + len(prepared.left_out)
    print(printable(f"Prepared {prepared.crops:,} of {total:,} photos in {out}."))


@app.command()
def enroll(
    model: ModelName,
    photos: Annotated[
        list[Path] | None,
        argument(
            "[PHOTOS]...",
            "A folder with a subfolder for each person; or, with --name, one person's photos.",
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Whose photos they are.")] = None,
    strangers: Annotated[
        Path | None,
        option(
            "DIR",
            "Photos of people whom the model never trained on, a subfolder for each. They set "
            "the threshold, and replace the gallery's earlier strangers.",
        ),
    ] = None,
    false_accepts: Annotated[
        str | None, option("N%", "The share of strangers' visits let in. A new gallery has 1%.")
    ] = None,
    gallery: GalleryPath = GALLERY,
    _plugins: Plugins = None,
) -> None:
    """Add people to a gallery. Nothing is trained."""
    rate = None if false_accepts is None else _parse_rate(false_accepts)
    photos = photos or []
    if not photos and (name is not None or not (strangers or rate)):
        raise MuskoxError("Give the photos to enrol, after the model.")
    extras.require("faces")

    from muskox import events
    from muskox.faces import enrolment
    from muskox.faces.gallery import edits
    from muskox.faces.gallery.faces import check_name, name_key
    from muskox.faces.matching.matcher import Matcher
    from muskox.faces.recognizer import Recognizer
    from muskox.serving.predictions import find_pictures

    with events.shown(True):
        if name is None:
            people = enrolment.people_in_folders(photos, "For one person's photos, add --name.")
        else:
            people = {check_name(name): find_pictures(photos)}
        others = enrolment.people_in_folders([*filter(None, [strangers])], "Sort them by person.")
        recognizer = Recognizer(model, open_folder(gallery))
        others = enrolment.drop_trained_people(recognizer.model, others)
        found = enrolment.embed_people(recognizer.model, people)
        unknown = enrolment.embed_people(recognizer.model, others)

    def change(old: "Gallery") -> "Gallery":
        new = replace(old, rate=rate or old.rate, last_change="Set the threshold.", is_undone=False)
        if strangers:
            new = replace(new, strangers=unknown.faces.with_digests_from(old.people))
        return edits.add(new, found.faces) if len(found.faces) else new

    before, saved = recognizer.folder.update(change, recognizer.empty_gallery)
    _print_left_out(found.left_out | unknown.left_out)
    if repeated := len(found.faces) - len(saved.people) + len(before.people):
        print(f"Already there: {counted(repeated, 'photo')}.")
    if strangers:
        kept = unknown.faces
        print(f"Kept {len(kept):,} photos of {len(set(kept.names)):,} strangers.")
    enrolled = set(map(name_key, found.faces.names))
    if missed := [person for person in people if name_key(person) not in enrolled]:
        events.warn(f"No photo shows exactly one face, so not enrolled: {', '.join(missed)}.")
    print_gallery(Matcher(saved), recognizer.folder)


@app.command()
def recognize(
    model: ModelName,
    images: Pictures,
    gallery: GalleryPath = GALLERY,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Name each face in photos. A stranger is 'unknown'."""
    extras.require("faces")

    from muskox.serving.predictions import find_pictures

    paths, folder = find_pictures(images), open_folder(gallery)
    folder.read()  # a mistyped --gallery must not turn everyone into a stranger

    from muskox.faces import photos
    from muskox.faces.recognizer import Recognizer

    recognizer = Recognizer(model, folder)
    print_warnings(recognizer.matcher)
    read = photos.read_photos(paths, recognizer.model.layout)
    results = (
        {"path": str(path)}
        | ({"error": photo.error} if photo.error else {"faces": recognizer.recognize(photo)})
        for path, photo in zip(paths, read, strict=True)
    )
    print_results(results, as_json, _face_rows)


@app.command()
def serve(
    model: ModelName,
    gallery: GalleryPath = GALLERY,
    host: Host = "127.0.0.1",
    port: Port = 5000,
    api_key: ApiKey = None,
    recent: Annotated[
        int, option("N", "Recent faces that the page keeps in memory. 0 for none.", min=0, max=500)
    ] = 48,
    _plugins: Plugins = None,
) -> None:
    """Serve the household's page, and DeepStack's face API for Double Take and Home Assistant."""
    from muskox import memory
    from muskox.serving.http import sockets

    extras.require("faces")
    with sockets.listen(host, port, has_key=api_key is not None) as listener:
        memory.reuse_blocks()

        from muskox import events
        from muskox.faces.recognizer import Recognizer
        from muskox.faces.web import service
        from muskox.serving.http import server

        with events.shown(True):
            recognizer = Recognizer(model, open_folder(gallery))
        print_warnings(recognizer.matcher)
        count = len(recognizer.matcher.gallery.photo_counts())
        where = sockets.url(listener)
        print(printable(f"Serving {gallery} ({count:,} enrolled) on {where}"), flush=True)
        server.run(service.build(recognizer, api_key, recent), listener)


app.command("list")(face_gallery.list_people)
for command in (*face_gallery.COMMANDS, harden, train, measure):
    app.command()(command)


def _parse_rate(typed: str) -> float:
    """The % is required: a bare 0.1, read as a share, would let in 100 times what 0.1% does."""
    with suppress(ValueError):
        rate = float(typed.strip().removesuffix("%").replace(",", ".")) / 100
        if "%" in typed and _LOWEST_RATE <= rate <= _HIGHEST_RATE:
            return rate
    raise MuskoxError(
        f"--false-accepts is '{typed}'. Give a percentage from {_LOWEST_RATE:.2%} to "
        f"{_HIGHEST_RATE:.0%}, with its % sign, such as 1%."
    )


def _face_rows(result: dict[str, Any]) -> list[tuple[str, ...]]:
    box = "{x_min},{y_min},{x_max},{y_max}"
    rows = [(f["userid"], f"{f['confidence']:.2f}", box.format(**f)) for f in result["faces"]]
    return [*rows] or [("(no face)",)]


def _print_left_out(left_out: Mapping[Path, str]) -> None:
    for path, problem in left_out.items():
        print(format_row(f"Left out {path}: {problem}"))
