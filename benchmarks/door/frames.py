"""Faces in hard frames: how many are found and named, and the CPU time that each frame takes."""

import io
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from muskox.faces import embeddings, enrolment, photos
from muskox.faces.gallery import edits
from muskox.faces.gallery.contents import Gallery
from muskox.faces.matching.matcher import Matcher
from muskox.faces.models.face_model import open_face_model

_HEAD, _SENSOR_NOISE = 1.35, 2.0  # a close crop of a head is this much wider than its face
_ENROLLED, _TRIED = 10, 2


@dataclass(frozen=True)
class Scene:
    size: tuple[int, int]
    face: int  # pixels across
    light: float = 1  # on the background
    face_light: float = 1
    has_lamp: bool = False
    is_grey: bool = False


SCENES = {
    "720p, by day": Scene((1280, 720), 120),
    "1080p, a lit face in a dark yard": Scene((1920, 1080), 90, 0.04),
    "1080p, a dark face, and a lamp": Scene((1920, 1080), 120, 0.1, 0.15, has_lamp=True),
    "1080p, grey as by infrared, on black": Scene((1920, 1080), 90, 0.06, 1.1, is_grey=True),
    "4,608 pixels wide, a face of 60": Scene((4608, 2592), 60),
}


def measure(typed: Path, folder: Path, background: Path) -> dict[str, dict[str, float]]:
    """Each person is enrolled alone, and their next photos are pasted on the `background`."""
    model, generator = open_face_model(typed, 1), np.random.default_rng(0)
    blank, tried = Gallery("", "", scores=model.card.strangers), []
    for name, paths in enrolment.people_in_folders([folder], "").items():
        faces = enrolment.embed_people(model, {name: paths[:_ENROLLED]}).faces
        tried += [(Matcher(edits.add(blank, faces)), path) for path in paths[_ENROLLED:][:_TRIED]]
    results = {}
    for title, scene in SCENES.items():
        yard, rows = _draw_yard(scene, background, generator), []
        for matcher, path in tried:
            frame, started = _paste(scene, yard, path, generator), time.process_time()
            crops = [face.crop for face in photos.read_photo(frame, model.layout).faces]
            matches = matcher.match(embeddings.embed(model, crops)) if crops else []
            spent = time.process_time() - started
            rows.append((bool(crops), any(match.is_match for match in matches), 1000 * spent))
        found, named, spent = np.transpose(rows)
        results[title] = {
            "frames": len(rows),
            "found": int(found.sum()),
            "named": int(named.sum()),
            "cpu_ms": round(np.median(spent)),
        }
    return results


def _draw_yard(scene: Scene, background: Path, generator: np.random.Generator) -> Image.Image:
    pixels = np.asarray(ImageOps.fit(Image.open(background).convert("RGB"), scene.size))
    noise = _SENSOR_NOISE * generator.standard_normal((*pixels.shape[:2], 1), np.float32)
    yard = Image.fromarray((pixels * np.float32(scene.light) + noise).clip(0, 255).astype(np.uint8))
    if scene.has_lamp:
        ImageDraw.Draw(yard).ellipse((0, 0, yard.width // 6, yard.width // 6), "white")
    return yard


def _paste(scene: Scene, yard: Image.Image, path: Path, generator) -> io.BytesIO:
    head = Image.open(path).convert("RGB").point(lambda level: level * scene.face_light)
    head, frame = ImageOps.scale(head, _HEAD * scene.face / head.width), yard.copy()
    left = generator.integers(frame.width // 5, frame.width - head.width)
    frame.paste(head, (left, generator.integers(frame.height - head.height)))
    frame.convert("L" if scene.is_grey else "RGB").save(content := io.BytesIO(), "JPEG", quality=88)
    return content
