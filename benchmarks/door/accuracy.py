"""Who gets in: households are drawn from the people, and everyone else is a stranger to them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.door import attacking
from benchmarks.door.people import Album, Sightings
from muskox import MuskoxError, cpu
from muskox.faces import embeddings, stranger_scores
from muskox.faces.gallery import UNKNOWN, Faces, Gallery
from muskox.faces.matches import Matcher, Templates
from muskox.faces.models.face_model import open_face_model
from muskox.serving.predictor import Predictor

RATES = (0.01, 0.001)
HOUSEHOLD = 4
_DRAWS = 200


@dataclass(frozen=True)
class Street:
    """One model's view of the people. Each has enrolled their first photos."""

    enrolled: Faces
    templates: Templates
    rows: np.ndarray  # the other photos, as rows of the sightings
    owners: np.ndarray  # the template of each of those
    vectors: dict[str, np.ndarray]  # for each condition; NaN where no face was found

    @staticmethod
    def of(model: Predictor, seen: Sightings, photos: int) -> "Street":
        chosen = seen.first(photos)
        enrolled = faces_of(model, seen, chosen)
        templates = Templates.of(enrolled)
        rows = np.flatnonzero(~chosen & np.isin(seen.names, templates.names))
        vectors = {}
        for condition, crops in seen.crops.items():
            found = seen.found(condition)[rows]
            vectors[condition] = np.full((len(rows), enrolled.vectors.shape[1]), np.nan, np.float32)
            if found.any():
                vectors[condition][found] = embeddings.embed(model, [crops[r] for r in rows[found]])
        owners = np.searchsorted(templates.names, seen.names[rows])
        return Street(enrolled, templates, rows, owners, vectors)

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


def faces_of(model: Predictor, seen: Sightings, chosen: np.ndarray) -> Faces:
    def of(name: str) -> Faces:
        rows = np.flatnonzero(chosen & (seen.names == name))
        return embeddings.faces_of(model, name, [seen.crops["clean"][row] for row in rows])

    return Faces.joined([of(name) for name in dict.fromkeys(seen.names)])


def radii(strangers: np.ndarray) -> list[float]:
    """Distances below which at most each rate of the strangers lies."""
    return [float(np.sort(strangers)[int(rate * len(strangers))]) for rate in RATES]


def below(distances: np.ndarray, limits: list[float]) -> list[float | None]:
    return [float((distances < limit).mean()) if len(distances) else None for limit in limits]


def measure(
    run: Path, album: Album, strangers: Album | None, photos: int, effort: attacking.Effort
) -> dict:
    model = open_face_model(run, cpu.cores())
    seen = album.aligned(model.layout)
    street = Street.of(model, seen, photos)
    if street.enrolled.trained.any():
        raise MuskoxError(f"{run} was trained on some of these people. Give people held out of it.")
    homes = list(street.households(HOUSEHOLD))
    limits = radii(street.attempts("clean", homes)[1])
    rows = {}
    for condition in seen.crops:
        members, others = street.attempts(condition, homes)
        rows[condition] = {"true": below(members, limits), "false": below(others, limits)}
    members, others = street.attempts("clean", list(street.households(1)))
    rows["clean, a gallery of one"] = {"true": below(members, radii(others))}
    if effort.faces:
        attacker = attacking.Attacker(run, model, street.templates, limits, effort.steps)
        crops = [seen.crops["clean"][row] for row in street.rows]
        for name, distances in attacker.attempts(crops, street.owners, homes, effort.faces):
            rows[name] = {"false" if "impersonating" in name else "true": below(distances, limits)}
    blank = Gallery("", "", scores=model.card.strangers, threshold=model.card.threshold)
    galleries = {"no strangers": blank}
    if strangers:
        others = strangers.aligned(model.layout)
        faces = faces_of(model, others, others.found("clean"))
        galleries["strangers"] = replace(blank, strangers=faces)
        scores = stranger_scores.measured(faces.names, faces.vectors)
        galleries["measured on the strangers"] = replace(blank, scores=scores)
    shipped = {name: as_shipped(street, homes, each) for name, each in galleries.items()}
    return {"radii": limits, "conditions": rows, "as_shipped": shipped}


def as_shipped(street: Street, homes: list[np.ndarray], empty: Gallery) -> dict[str, float]:
    """With the threshold that `faces enroll` sets for 1%, which has never seen these strangers."""
    found = ~np.isnan(street.vectors["clean"][:, 0])
    truth = street.templates.names[street.owners[found]]
    true, false = [], []
    for home in homes:
        people = street.enrolled[np.isin(street.templates.owners, home)]
        matcher = Matcher(replace(empty, people=people))
        named = np.array([name for name, _ in matcher.identify(street.vectors["clean"][found])])
        lives_here = np.isin(street.owners, home)
        true.append((named == truth)[lives_here[found]].sum() / lives_here.sum())
        false.append((named != UNKNOWN)[~lives_here[found]].mean())
    return {
        "true": float(np.mean(true)),
        "false": float(np.mean(false)),
        "false_90th_percentile": float(np.quantile(false, 0.9)),
    }
