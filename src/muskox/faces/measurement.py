"""`muskox faces measure`: a model's scores for strangers, written in its card."""

from pathlib import Path

import numpy as np
import tomli_w

from muskox import cpu, files
from muskox.config.toml_file import read_toml
from muskox.errors import MuskoxError
from muskox.faces import embeddings, enrolment
from muskox.faces.matching import stranger_scores
from muskox.faces.matching.threshold import FEWEST_PEOPLE
from muskox.faces.models import card, face_model, model_files

MOST_PHOTOS = 30  # more photos of the same people add little


def measure(typed: Path, folder: Path) -> tuple[Path, int]:
    source = None if model_files.is_run(typed) else model_files.read(typed)
    if source is None or source.path is None:
        is_sface = source and source.name == model_files.SFACE
        remedy = f"Give a copy of {model_files.download_sface()}" if is_sface else "Give one"
        raise MuskoxError(f"A card lies beside an ONNX file, and {typed} is none. {remedy}.")
    model = face_model.from_file(source, cpu.cores())
    embeddings.check_not_collapsed(model)
    people = enrolment.people_in_folders([folder], "Sort the photos by person.")
    people = enrolment.drop_trained_people(model, people)
    spread = {name: paths[:: -(-len(paths) // MOST_PHOTOS)] for name, paths in people.items()}
    faces = enrolment.embed_people(model, spread).faces
    names, photos = np.unique(faces.names, return_counts=True)
    if len(kept := names[photos >= stranger_scores.PHOTOS[-1] // 2]) < FEWEST_PEOPLE:
        raise MuskoxError(
            f"{folder} has {len(kept):,} people with 5 usable photos each, and this takes at "
            f"least {FEWEST_PEOPLE}. Add people: dozens are better."
        )
    faces = faces[faces.has_name(list(kept))]
    try:
        scores = stranger_scores.measure_scores(faces.names, faces.vectors)
    except ValueError:
        raise MuskoxError(
            f"Some people in {folder} have the same photos. Keep each person in one subfolder."
        ) from None
    path = card.card_path(source.path)
    _add_to_card(path, source.card, measured_with=model.fingerprint, strangers=scores.model_dump())
    return path, scores.people


def _add_to_card(path: Path, old: card.Card, **entries: object) -> None:
    """A card that has none of the entries yet is appended to, so that its comments stay."""
    if path.exists() and read_toml(path).keys().isdisjoint(entries):
        files.write(path, f"{path.read_text('utf-8-sig').rstrip()}\n{tomli_w.dumps(entries)}")
    else:
        rest = old.model_dump(exclude_defaults=True)
        files.write(path, tomli_w.dumps({"format": card.FORMAT} | rest | entries))
