"""dlib as its own examples use it: its detector, landmarks, crops and Euclidean distance."""

from dataclasses import dataclass
from pathlib import Path

import dlib
import numpy as np

from benchmarks.door import accuracy
from benchmarks.door.people import Detections
from muskox.data.decoders import image_files
from muskox.faces import photos
from muskox.faces.models import dlib_resnet

THRESHOLD = 0.6


@dataclass(frozen=True)
class _Means:
    names: np.ndarray
    means: np.ndarray

    def distances(self, vectors: np.ndarray) -> np.ndarray:
        return np.linalg.norm(vectors[:, None] - self.means, axis=2)


def measure(folder: Path, detections: Detections, enrolled: int) -> dict:
    vectors = _embed(folder, detections.photos)
    names, found = np.unique(detections.names), ~np.isnan(vectors[:, 0])
    first = [np.flatnonzero(found & (detections.names == name))[:enrolled] for name in names]
    means = _Means(names, np.array([vectors[rows].mean(axis=0) for rows in first]))
    rows = np.setdiff1d(np.arange(len(vectors)), np.concatenate(first))
    owners = np.searchsorted(names, detections.names[rows])
    trial = accuracy.Trial(None, means, rows, owners, {"clean": vectors[rows]})
    members, strangers = trial.attempts("clean", list(trial.households(accuracy.HOUSEHOLD)))
    return {
        "found": float(found.mean()),
        "true": accuracy.below(members, accuracy.radii(strangers)),
        "as_shipped": {
            "true": float((members < THRESHOLD).mean()),
            "false": float((strangers < THRESHOLD).mean()),
        },
    }


def _embed(folder: Path, paths: list[Path]) -> np.ndarray:
    detect = dlib.get_frontal_face_detector()
    mark = dlib.shape_predictor(str(folder / "shape_predictor_5_face_landmarks.dat"))
    network = dlib.face_recognition_model_v1(str(folder / dlib_resnet.FILE))
    vectors = np.full((len(paths), 128), np.nan)
    for row, path in enumerate(paths):
        pixels = np.asarray(image_files.upright(path, photos.LONGEST_SIDE)[0])
        if boxes := list(detect(pixels, 1)):
            largest = max(boxes, key=lambda box: box.area())
            vectors[row] = network.compute_face_descriptor(pixels, mark(pixels, largest))
    return vectors
