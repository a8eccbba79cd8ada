"""`muskox faces prepare`: a folder of photos to a folder of aligned crops with the same layout."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from muskox import files
from muskox.data.decoders import image_files
from muskox.data.readers.folder import file_tree
from muskox.errors import MuskoxError, some
from muskox.events import warn
from muskox.faces import photos
from muskox.faces.detection import alignment

FORMAT = 1
_MARKER = ".faces.json"
_CHECKED = 20


@dataclass(frozen=True)
class Prepared:
    crops: int
    left_out: dict[Path, str]


def prepare(source: Path, out: Path) -> Prepared:
    if not source.is_dir():
        raise MuskoxError(f"{source} is not a folder. Give one with a subfolder for each person.")
    # The old suffix stays in the name, so that a.jpg and a.png do not collide.
    targets = {
        path: out / f"{path.relative_to(source)}.png" for _, path in file_tree.pictures_in(source)
    }
    _refuse_overlap(source, out, targets)
    _mark_as_crops(out)
    stale = [path for path, target in targets.items() if not _is_current(path, target)]
    problems = photos.map_in_parallel(lambda path: _crop(path, targets[path]), stale)
    left_out = {path: problem for path, problem in zip(stale, problems, strict=True) if problem}
    made = {target for path, target in targets.items() if path not in left_out}
    if not made:
        path, problem = next(iter(left_out.items()))
        raise MuskoxError(
            f"No photo in {source} shows exactly one face ({path}: {problem}). Use photos of one "
            "person, whose face is at least 1/32 of the longer side."
        )
    if others := [str(path) for _, path in file_tree.pictures_in(out) if path not in made]:
        warn(
            f"{out} also holds {len(others):,} crops that are not from today's photos: "
            f"{some(others, 3)}. Delete them if they should not be trained on."
        )
    return Prepared(len(made), left_out)


def require_crops(folder: Path) -> None:
    """Whole photos would train without complaint, and harden the model against nothing."""
    found = file_tree.pictures_in(folder) if folder.is_dir() else []
    for _, path in found[:: max(1, len(found) // _CHECKED)]:
        with suppress(image_files.UnreadableError):
            if image_files.header(path)[:2] != (alignment.SIDE, alignment.SIDE):
                raise MuskoxError(
                    f"{path} is not an aligned crop. Make crops with: muskox faces prepare PHOTOS "
                    "--out crops"
                )


def _refuse_overlap(source: Path, out: Path, targets: dict[Path, Path]) -> None:
    first, second = source.resolve(), out.resolve()
    nested = first.is_relative_to(second) or second.is_relative_to(first)
    # Either folder may hold links into the other.
    if nested or {path.resolve() for path in targets} & {t.resolve() for t in targets.values()}:
        raise MuskoxError(
            f"{out} and {source} overlap, and the photos must stay as they are. Give --out a "
            "folder beside them."
        )


def _mark_as_crops(out: Path) -> None:
    marker = out / _MARKER
    if marker.exists():
        if files.read_json(marker) != {"format": FORMAT}:
            raise MuskoxError(
                f"{out} was prepared by a newer muskox. Upgrade muskox, or give --out a new folder."
            )
        return
    with files.writing(out):
        if out.is_file() or files.occupants(out):
            raise MuskoxError(f"{out} holds other files. Give --out a new or empty folder.")
    files.write_json(marker, {"format": FORMAT})


def _is_current(path: Path, target: Path) -> bool:
    """A crop carries its photo's time, so a photo that is swapped for an older one is noticed."""
    return target.exists() and path.exists() and target.stat().st_mtime == path.stat().st_mtime


def _crop(path: Path, target: Path) -> str:
    photo = photos.read_photo(path)
    if not photo.problem:
        with files.replacing(target, private=True) as scratch:
            photo.faces[0].crop.save(scratch, "PNG", compress_level=1)
            status = path.stat()
            os.utime(scratch, ns=(status.st_atime_ns, status.st_mtime_ns))
    return photo.problem
