"""The rate that each household gets, with the threshold that `faces enroll` sets, by the visit.

A visit's frames are different photos of one person. They vary more than a video's frames do, which
gives strangers and members alike more chances.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.door import people
from muskox import cpu
from muskox.faces import embeddings, measurement
from muskox.faces.gallery import edits
from muskox.faces.gallery.contents import DEFAULT_RATE, Gallery
from muskox.faces.gallery.faces import FaceTable
from muskox.faces.matching import stranger_scores
from muskox.faces.matching.matcher import Matcher
from muskox.faces.matching.visits import Visits
from muskox.faces.models.face_model import open_face_model

Embedded = dict[str, np.ndarray]  # each person's photos; NaN where no face was found
_TRIED = 40  # people
_VISITS = 25  # of each person, to each household


def embed(model: Path, folder: Path, most: int, cache: Path) -> Embedded:
    """The cache holds faces' embeddings, so keep it as you would their photos."""
    if not cache.exists():
        opened = open_face_model(model, cpu.cores())
        seen = people.detect(folder, most, []).aligned(opened.layout)
        found = embeddings.embed(opened, [crop for crop in seen.crops["clean"] if crop])
        vectors = np.full((len(seen.names), found.shape[1]), np.nan, np.float32)
        vectors[seen.found("clean")] = found
        cache.parent.mkdir(parents=True, exist_ok=True)
        with cache.open("wb") as file:
            np.savez(file, names=seen.names.astype(str), clean=vectors)
    with np.load(cache) as stored:
        names, vectors = stored["names"], stored["clean"]
    return {name: vectors[names == name] for name in sorted(set(names.tolist()))}


def to_table(everyone: Embedded, photos: int) -> FaceTable:
    found = {name: v[~np.isnan(v[:, 0])][:photos] for name, v in everyone.items()}
    names = np.array([name for name, vectors in found.items() for _ in vectors], object)
    vectors, no = np.concatenate([*found.values()]), np.zeros(len(names), bool)
    digests = np.ascontiguousarray(vectors[:, :2]).view(np.int64)[:, 0]
    # Without wobbles nothing is near-certain, and the radius alone decides.
    return FaceTable(
        names, vectors, no.astype(np.float32), digests, no, no, np.full(len(no), b"", object)
    )


@dataclass(frozen=True)
class Protocol:
    households: int
    size: int = 4
    photos: int = 10
    frames: tuple[int, ...] = (1, 3, 10, 30)


def measure_all(
    model: Path, everyone: Embedded, others: Embedded | None, households: int
) -> dict[str, list[dict]]:
    """The rules were chosen on the people who are measured here. Others are tried."""
    order = [[*everyone][index] for index in np.random.default_rng(0).permutation(len(everyone))]
    few, unseen = people.HELD_OUT.values()  # as `split` deals them
    tried = {name: everyone[name] for name in order[few : few + _TRIED]}
    measured = {name: everyone[name] for name in order if name not in tried}
    some = dict([*measured.items()][:few])

    def from_scores(source: Embedded) -> Gallery:
        faces = to_table(source, measurement.MOST_PHOTOS)
        return Gallery("", "", scores=stranger_scores.measure_scores(faces.names, faces.vectors))

    usual, ends = from_scores(measured), Protocol(households, frames=(1, 30))
    shipped = Gallery("", "", scores=open_face_model(model, 1).card.strangers)
    trials = {
        f"scores of {len(measured)}": (usual, tried, Protocol(households)),
        "a household of one": (usual, tried, replace(ends, size=1)),
        "a household of eight": (usual, tried, replace(ends, size=8)),
        "three photos each": (usual, tried, replace(ends, photos=3)),
        f"scores of {few}": (from_scores(some), tried, ends),
        f"no scores, {few} strangers": (Gallery("", "", strangers=to_table(some, 10)), tried, ends),
    }
    if others:
        trials[f"scores of the {len(others)} others"] = (from_scores(others), tried, ends)
    if shipped.scores:
        trials["its own card"] = (shipped, dict([*tried.items()][:unseen]), ends)
    results = {name: measure(*trial) for name, trial in trials.items()}
    return results | {"set aside": [measure_questions(usual, tried, ends)]}


def measure(blank: Gallery, everyone: Embedded, protocol: Protocol) -> list[dict]:
    """For each length of visit. Each household is drawn anew, and the others are its strangers."""
    generator, shares = np.random.default_rng(0), []
    for _ in range(protocol.households):
        home = generator.choice([*everyone], protocol.size, replace=False).tolist()
        enrolled = to_table({name: everyone[name] for name in home}, protocol.photos)
        matcher = Matcher(edits.add(blank, enrolled))
        tried = {n: v[protocol.photos :] if n in home else v for n, v in everyone.items()}
        alone = {name: _name_each(matcher, vectors) for name, vectors in tried.items()}
        row = []
        for frames in protocol.frames:
            true, false, apart = [], [], []
            for name, vectors in tried.items():
                visits = _draw_visits(generator, len(vectors), frames)
                wanted = alone[name] == name if name in home else alone[name] != ""
                # Frames that are judged together match only if they would alone.
                may = wanted[visits].any(axis=1)
                did = [
                    m and _is_let_in(matcher, vectors[v], wanted[v])
                    for v, m in zip(visits, may, strict=True)
                ]
                (true if name in home else false).extend(did)
                apart.extend([] if name in home else may)
            row.append([np.mean(true), np.mean(false), np.mean(apart)])
        shares.append(row)
    return [
        {
            "frames": frames,
            "true": float(true.mean()),
            "false": float(false.mean()),
            "within": float((false <= DEFAULT_RATE).mean()),
            "false_apart": float(apart.mean()),
            "within_apart": float((apart <= DEFAULT_RATE).mean()),
        }
        for frames, (true, false, apart) in zip(
            protocol.frames, np.transpose(shares, (1, 2, 0)), strict=True
        )
    ]


def measure_questions(blank: Gallery, everyone: Embedded, protocol: Protocol) -> dict[str, float]:
    """The share of photos that are set aside, by how they were added."""
    generator, asked = np.random.default_rng(0), {}
    for _ in range(protocol.households):
        *home, stranger = generator.choice([*everyone], protocol.size + 1, replace=False).tolist()
        gallery = edits.add(blank, to_table({n: everyone[n] for n in home}, protocol.photos))
        asked.setdefault("own, at first", []).extend(gallery.people.set_aside)
        for kind, who, name, photos in [
            ("own, later", home[0], home[0], 1),
            ("another member's", home[1], home[0], 1),
            ("a stranger's", stranger, home[0], 1),
            ("a member's, under a new name", home[1], "new", protocol.photos),
        ]:
            later = generator.permutation(everyone[who][protocol.photos :])
            added = edits.add(gallery, to_table({name: later}, photos)).people
            asked.setdefault(kind, []).extend(added.set_aside[len(gallery.people) :])
    return {kind: float(np.mean(each)) for kind, each in asked.items()}


def _name_each(matcher: Matcher, vectors: np.ndarray) -> np.ndarray:
    matches = matcher.match(np.nan_to_num(vectors))
    return np.array([match.nearest if match.is_match else "" for match in matches])


def _draw_visits(generator: np.random.Generator, photos: int, frames: int) -> np.ndarray:
    if frames == 1:
        return np.arange(photos)[:, None]
    return generator.random((_VISITS, photos)).argsort(axis=1)[:, :frames]


def _is_let_in(matcher: Matcher, frames: np.ndarray, wanted: np.ndarray) -> bool:
    visits = Visits()
    return any(
        visits.match(matcher, frame[None], 0)[0].is_match and is_wanted
        for frame, is_wanted in zip(frames, wanted, strict=True)
        if not np.isnan(frame[0])
    )
