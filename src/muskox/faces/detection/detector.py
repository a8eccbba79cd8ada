"""Finding the faces in a photo, with MTCNN (Zhang et al., 2016)."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from muskox.faces.detection import alignment, mtcnn

MAX_FACES = 32
SMALLEST_FACE = 32  # pixels, and at least this share of the longer side:
SMALLEST_SHARE = 1 / 32
_SEARCHED_FACE = 24  # the photo is shrunk until its smallest face has this size
_MIN_CONFIDENCE = 0.9

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the photo


@dataclass(frozen=True)
class Face:
    box: Box
    confidence: float
    landmarks: alignment.Points
    crop: Image.Image


def find_faces(
    photo: Image.Image, layout: alignment.CropLayout = alignment.DEFAULT_LAYOUT, threads: int = 1
) -> list[Face]:
    """The faces in an RGB photo, largest first."""
    smallest = max(SMALLEST_FACE, max(photo.size) * SMALLEST_SHARE)
    if min(photo.size) < smallest:
        return []
    size = np.array([math.ceil(side * _SEARCHED_FACE / smallest) for side in photo.size])
    small = photo.resize(tuple(size), Image.Resampling.BILINEAR)
    # MTCNN stretches a box that crosses the edge, which misplaces the landmarks of a close-up.
    margin = _SEARCHED_FACE // 2
    searched = ImageOps.expand(alignment.brighten(small, small), margin, "grey")
    boxes, scores, points = mtcnn.detect(np.asarray(searched), _SEARCHED_FACE, threads)
    faces = []
    for box, score, marks in zip(boxes.astype(float), scores, points.astype(float), strict=True):
        if score < _MIN_CONFIDENCE:
            continue
        corners = ((box.reshape(2, 2) - margin) / size).clip(0, 1)
        left, top, right, bottom = corners.flatten().tolist()
        landmarks = ((marks + 0.5 - margin) / size * photo.size) @ [1, 1j]
        faces.append(((left, top, right, bottom), float(score), landmarks))
    faces.sort(key=lambda face: -_area(face[0]))
    return [Face(*face, alignment.align(photo, face[2], layout)) for face in faces[:MAX_FACES]]


def _area(box: Box) -> float:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)
