"""`muskox faces enroll`: from people's photo files to their embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from muskox.data.readers.folder import file_tree
from muskox.errors import MuskoxError, some
from muskox.events import note, warn
from muskox.faces import embeddings, photos
from muskox.faces.gallery.contents import MAX_FACES
from muskox.faces.gallery.faces import FaceTable, check_name, name_key
from muskox.faces.gallery.folder import is_gallery_picture
from muskox.faces.models.face_model import FaceModel

People = Mapping[str, Sequence[Path]]


@dataclass
class Embedded:
    faces: FaceTable
    left_out: dict[Path, str]


def people_in_folders(roots: Sequence[Path], remedy: str) -> People:
    people: dict[str, list[Path]] = {}
    for root in map(Path.expanduser, roots):
        found = file_tree.pictures_in(root) if root.is_dir() else []
        if all(len(names) == 1 for names, _ in found):
            raise MuskoxError(f"{root} is not a folder with a subfolder for each person. {remedy}")
        if loose := [names[0] for names, _ in found if len(names) == 1]:
            warn(f"Left out {len(loose):,} photos in {root} that name nobody: {some(loose)}.")
        for names, path in found:
            if len(names) > 1 and not is_gallery_picture(path):  # it may lie among the people
                people.setdefault(check_name(names[0]), []).append(path)
    return people


def drop_trained_people(model: FaceModel, people: People) -> People:
    """A model pushes the people it trained on far apart, so they would set too low a threshold."""
    classes = set(map(name_key, model.classes))
    if trained := [name for name in people if name_key(name) in classes]:
        if len(trained) == len(people):
            raise MuskoxError(
                "The model was trained on every one of those strangers. Give --strangers people "
                "who were kept out of its training."
            )
        note(f"Left out {len(trained):,} strangers whom the model trained on: {some(trained)}.")
    return {name: paths for name, paths in people.items() if name_key(name) not in classes}


def embed_people(model: FaceModel, people: People) -> Embedded:
    named = [(name, path) for name, paths in people.items() for path in paths]
    if len(named) > MAX_FACES:
        raise MuskoxError(
            f"That is {len(named):,} photos, past a gallery's limit of {MAX_FACES:,}. Use fewer "
            "photos of each person."
        )
    read = photos.read_photos([path for _, path in named], model.layout)
    parts, left_out = [], {}
    for name, group in groupby(zip(named, read, strict=True), lambda item: item[0][0]):
        crops = []
        for (_, path), photo in group:
            if photo.problem:
                left_out[path] = photo.problem
            else:
                crops.append(photo.faces[0].crop)
        parts.append(embeddings.embed_person(model, name, crops))
    if left_out and len(left_out) == len(named):
        path, problem = next(iter(left_out.items()))
        raise MuskoxError(
            f"No photo shows exactly one face ({path}: {problem}), so nobody was enrolled. Use "
            "photos of one person, taken from the front."
        )
    return Embedded(FaceTable.concatenate(parts).without_duplicates(), left_out)
