"""Finding the faces in a photo, with MTCNN (Zhang et al., 2016)."""

import hashlib
import io
import math
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np
import torch
from facenet_pytorch import ONet, PNet, RNet
from facenet_pytorch.models.utils.detect_face import detect_face
from PIL import Image, ImageOps

from muskox import extras, rng
from muskox.errors import MuskoxError
from muskox.faces import alignment

MAX_FACES = 32
SMALLEST_FACE = 32  # pixels, and at least this share of the longer side:
SMALLEST_SHARE = 1 / 32
_SEARCHED_FACE = 24  # the photo is shrunk until its smallest face has this size
_SURE = 0.9
_STAGE_THRESHOLDS, _PYRAMID_STEP = (0.6, 0.7, 0.7), 0.709
_STAGES = {
    PNet: ("pnet.pt", "a2a71925e0b9996a42f63e47efc1ca19043e69558b5c523b978d611dfae49c8f"),
    RNet: ("rnet.pt", "bbb937de72efc9ef83b186c49f5f558467a1d7e3453a8ece0d71a886633f6a86"),
    ONet: ("onet.pt", "165bfbe42940416ccfb977545cf0e976d5bf321f67083ae2aaaa5c764280118d"),
}

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the photo


@dataclass(frozen=True)
class Face:
    box: Box
    confidence: float
    landmarks: alignment.Points
    crop: Image.Image


def find(photo: Image.Image) -> list[Face]:
    """The faces in an RGB photo, largest first."""
    smallest = max(SMALLEST_FACE, max(photo.size) * SMALLEST_SHARE)
    if min(photo.size) < smallest:
        return []
    size = np.array([math.ceil(side * _SEARCHED_FACE / smallest) for side in photo.size])
    small = photo.resize(tuple(size), Image.Resampling.BILINEAR)
    # MTCNN stretches a box that crosses the edge, which misplaces the landmarks of a close-up.
    margin = _SEARCHED_FACE // 2
    searched = ImageOps.expand(alignment.brightened(small, small), margin, "grey")
    with torch.inference_mode():
        (boxes,), (points,) = detect_face(
            searched, _SEARCHED_FACE, *networks(), _STAGE_THRESHOLDS, _PYRAMID_STEP, "cpu"
        )
    faces = []
    for box, marks in zip(boxes.astype(float), points.astype(float), strict=True):
        if box[4] < _SURE:
            continue
        corners = ((box[:4].reshape(2, 2) - margin) / size).clip(0, 1)
        left, top, right, bottom = corners.flatten().tolist()
        landmarks = ((marks + 0.5 - margin) / size * photo.size) @ [1, 1j]
        faces.append(((left, top, right, bottom), float(box[4]), landmarks))
    faces.sort(key=lambda face: -_area(face[0]))
    return [Face(*face, alignment.align(photo, face[2])) for face in faces[:MAX_FACES]]


def _area(box: Box) -> float:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)


@cache
def networks() -> list[torch.nn.Module]:
    """Their weights ship only in PyTorch's pickled format, so only the known bytes are read.

    The library's own loader leaves `weights_only` to a default, which a variable can switch off.
    """
    loaded = []
    for stage, (name, digest) in _STAGES.items():
        content = (resources.files("facenet_pytorch") / "data" / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != digest:
            raise MuskoxError(
                f"facenet-pytorch's {name} is not the file of its version 2.5.3, so it was not "
                f"read. Uninstall facenet-pytorch, then run: {extras.install_line('faces')}"
            )
        with rng.borrowed(0):
            network = stage(pretrained=False)
        network.load_state_dict(torch.load(io.BytesIO(content), "cpu", weights_only=True))
        # Pooling is several times faster in this layout.
        loaded.append(network.eval().to(memory_format=torch.channels_last))
    return loaded
