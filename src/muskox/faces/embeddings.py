"""From aligned crops to the vectors that a gallery keeps."""

import hashlib
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from muskox.data.decoders import image_files
from muskox.errors import MuskoxError
from muskox.faces.gallery.faces import NO_FACES, FaceTable, name_key
from muskox.serving.predictor import Floats, Predictor

_BATCH, _PICTURE = 16, 112
_LEAST_DIFFERENCE = 0.01
_NUDGE = 3  # pixels of a crop: about as far as the detector's landmarks wander


def embed(model: Predictor, crops: Sequence[Image.Image]) -> Floats:
    """Unit vectors: the features of each crop plus those of its mirror image."""
    channels, height, width = model.input_shape
    sums = []
    for start in range(0, len(crops), _BATCH):
        batch = crops[start : start + _BATCH]
        pixels = np.stack([image_files.fit(crop, channels, (height, width)) for crop in batch])
        _, features = model.run_uint8(np.concatenate([pixels, pixels[..., ::-1]]))
        sums.append(features[: len(batch)] + features[len(batch) :])
    vectors = np.concatenate(sums)
    if not np.isfinite(vectors).all():
        raise MuskoxError("The model's features are not finite. Train it at a lower training.lr.")
    return unit(vectors)


def check_not_collapsed(model: Predictor) -> None:
    """A model whose features never change would take every stranger for the first person."""
    patterns = [Image.linear_gradient("L"), Image.radial_gradient("L")]
    first, second = embed(model, [pattern.convert("RGB") for pattern in patterns])
    if np.linalg.norm(first - second) < _LEAST_DIFFERENCE:
        raise MuskoxError(
            "The model gives the same features for any picture, so it cannot tell people apart. "
            "Train it again, at a lower training.lr or attack.eps."
        )


def unit(vectors: Floats) -> Floats:
    scaled: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
    return scaled


def embed_person(model: Predictor, name: str, crops: Sequence[Image.Image]) -> FaceTable:
    if not crops:
        return NO_FACES
    vectors = embed(model, crops)
    nudged = embed(model, [_nudge(crop) for crop in crops])
    digests = b"".join(hashlib.sha256(crop.tobytes()).digest()[:8] for crop in crops)
    return FaceTable(
        names=np.full(len(crops), name, object),
        vectors=vectors,
        wobbles=1 - (vectors * nudged).sum(axis=1),
        digests=np.frombuffer(digests, np.int64),
        trained=np.full(len(crops), name_key(name) in map(name_key, model.classes)),
        set_aside=np.zeros(len(crops), bool),
        pictures=np.array([*map(to_picture, crops)], object),
    )


def to_picture(crop: Image.Image) -> bytes:
    """A face for people to look at, as a JPEG of about 4 KB."""
    crop.resize((_PICTURE, _PICTURE)).save(content := io.BytesIO(), "JPEG", quality=85)
    return content.getvalue()


def _nudge(crop: Image.Image) -> Image.Image:
    return crop.resize(crop.size, Image.Resampling.BICUBIC, (_NUDGE, _NUDGE, *crop.size))
