"""True and false accepts. Households are drawn from the people, and the rest are strangers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.door import attacking
from benchmarks.door.people import Crops, Detections
from muskox import MuskoxError, cpu
from muskox.faces import embeddings
from muskox.faces.gallery.faces import FaceTable
from muskox.faces.matching.templates import Templates
from muskox.faces.models.face_model import open_face_model
from muskox.serving.predictor import Predictor

RATES = (0.01, 0.001)
HOUSEHOLD = 4
_DRAWS = 200


@dataclass(frozen=True)
class Trial:
    """One model's embeddings: each person's first photos are enrolled, and the rest are probes."""

    enrolled: FaceTable
    templates: Templates
    rows: np.ndarray  # the other photos, as rows of the crops
    owners: np.ndarray  # the template of each of those
    vectors: dict[str, np.ndarray]  # for each condition; NaN where no face was found

    @staticmethod
    def embed(model: Predictor, seen: Crops, photos: int) -> "Trial":
        chosen = seen.first(photos)
        enrolled = embed_rows(model, seen, chosen)
        templates = Templates.from_faces(enrolled)
        rows = np.flatnonzero(~chosen & np.isin(seen.names, templates.names))
        vectors = {}
        for condition, crops in seen.crops.items():
            found = seen.found(condition)[rows]
            vectors[condition] = np.full((len(rows), enrolled.vectors.shape[1]), np.nan, np.float32)
            if found.any():
                vectors[condition][found] = embeddings.embed(model, [crops[r] for r in rows[found]])
        owners = np.searchsorted(templates.names, seen.names[rows])
        return Trial(enrolled, templates, rows, owners, vectors)

    def households(self, size: int) -> Iterator[np.ndarray]:
        people, generator = len(self.templates.names), np.random.default_rng(0)
        if people <= size:
            raise MuskoxError(f"A household of {size} needs more than {people} people to draw on.")
        return (generator.choice(people, size, replace=False) for _ in range(_DRAWS))

    def attempts(self, condition: str, homes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The distances of members, infinite if unseen or misnamed; and of the strangers seen."""
        distances = self.templates.distances(self.vectors[condition])
        found, members, strangers = ~np.isnan(distances[:, 0]), [], []
        for home in homes:
            nearest, named = distances[:, home].min(axis=1), home[distances[:, home].argmin(axis=1)]
            lives_here = np.isin(self.owners, home)
            members.append(np.where(found & (named == self.owners), nearest, np.inf)[lives_here])
            strangers.append(nearest[found & ~lives_here])
        return np.concatenate(members), np.concatenate(strangers)


def embed_rows(model: Predictor, seen: Crops, chosen: np.ndarray) -> FaceTable:
    def embed(name: str) -> FaceTable:
        rows = np.flatnonzero(chosen & (seen.names == name))
        return embeddings.embed_person(model, name, [seen.crops["clean"][row] for row in rows])

    return FaceTable.concatenate([embed(name) for name in dict.fromkeys(seen.names)])


def radii(strangers: np.ndarray) -> list[float]:
    """Distances below which at most each rate of the strangers lies."""
    return [float(np.sort(strangers)[int(rate * len(strangers))]) for rate in RATES]


def below(distances: np.ndarray, limits: list[float]) -> list[float | None]:
    return [float((distances < limit).mean()) if len(distances) else None for limit in limits]


def measure(
    run: Path,
    detections: Detections,
    photos: int,
    effort: attacking.Effort,
) -> dict:
    model = open_face_model(run, cpu.cores())
    seen = detections.aligned(model.layout)
    trial = Trial.embed(model, seen, photos)
    if trial.enrolled.trained.any():
        raise MuskoxError(f"{run} was trained on some of these people. Give people held out of it.")
    homes = list(trial.households(HOUSEHOLD))
    limits = radii(trial.attempts("clean", homes)[1])
    rows = {}
    for condition in seen.crops:
        members, others = trial.attempts(condition, homes)
        rows[condition] = {"true": below(members, limits), "false": below(others, limits)}
    members, others = trial.attempts("clean", list(trial.households(1)))
    rows["clean, a gallery of one"] = {"true": below(members, radii(others))}
    if effort.faces:
        attacker = attacking.Attacker(run, model, trial.templates, limits, effort.steps)
        crops = [seen.crops["clean"][row] for row in trial.rows]
        for name, distances in attacker.attempts(crops, trial.owners, homes, effort.faces):
            rows[name] = {"false" if "impersonating" in name else "true": below(distances, limits)}
    return {"radii": limits, "conditions": rows}
