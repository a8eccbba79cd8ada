"""Reading photo files, and finding their faces."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

from PIL import Image

from muskox import cpu, memory
from muskox.data.decoders import image_files
from muskox.events import bar
from muskox.faces.detection import detector
from muskox.faces.detection.alignment import DEFAULT_LAYOUT, CropLayout
from muskox.faces.detection.detector import Face

LONGEST_SIDE = 1920
# A larger photo with no close-up in it is searched again, at up to this size, for far faces.
_WIDEST, _CLOSE_UP = 4608, 1 / 6
_MOST_WORKERS = 8  # more would hold too many full-size photos at once
_CHUNK = 64

T = TypeVar("T")


@dataclass(frozen=True)
class Photo:
    faces: list[Face]
    size: tuple[int, int] = (0, 0)  # upright, at full size
    error: str = ""  # why it could not be read
    passers_by: int = 0  # far faces behind a nearer one, which do not keep it from being enrolled
    preview: Image.Image | None = None

    @property
    def problem(self) -> str:
        """Why it cannot be used as a photo of one person, or else the empty string."""
        if self.error:
            return f"unreadable: {self.error}"
        count = len(self.faces) - self.passers_by
        return {0: "no face", 1: ""}.get(count, f"{count} faces")

    def box(self, face: Face) -> dict[str, int]:
        pixels = (round(share * side) for share, side in zip(face.box, self.size * 2, strict=True))
        return dict(zip(("x_min", "y_min", "x_max", "y_max"), pixels, strict=True))


def read_photo(
    source: Path | BinaryIO,
    layout: CropLayout = DEFAULT_LAYOUT,
    limits: image_files.Limits = image_files.ROOMY,
    threads: int = 1,
    preview: int = 0,
) -> Photo:
    """With `preview`, it keeps a copy of the picture that is at most that many pixels a side."""
    try:
        image, size = image_files.upright(source, LONGEST_SIDE, limits)
        near, longest = detector.find_faces(image, layout, threads), max(size)
        small = image.reduce(math.ceil(max(image.size) / preview)) if preview else None
        heights = [(face.box[3] - face.box[1]) * size[1] for face in near]
        if longest <= LONGEST_SIDE or max(heights, default=0) > _CLOSE_UP * longest:
            return Photo(near, size, preview=small)
        del image
        memory.trim()
        # A whole factor, since JPEG is shrunk by one as it is decoded.
        image, _ = image_files.upright(source, longest // math.ceil(longest / _WIDEST), limits)
    except image_files.UnreadableError as error:
        return Photo([], error=str(error))
    far = detector.find_far_faces(image, near, layout, threads)
    return Photo(near + far, size, passers_by=len(far) if near else 0, preview=small)


def read_photos(paths: Sequence[Path], layout: CropLayout = DEFAULT_LAYOUT) -> Iterator[Photo]:
    return map_in_parallel(lambda path: read_photo(path, layout), paths)


def map_in_parallel(work: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[T]:
    """One photo on each core, in order. MTCNN's networks are too small to share between cores."""
    with (
        image_files.own_pixel_limit(),
        ThreadPoolExecutor(min(_MOST_WORKERS, cpu.cores())) as pool,
        bar("Finding faces", len(paths)) as advance,
    ):
        for start in range(0, len(paths), _CHUNK):
            for done, result in enumerate(pool.map(work, paths[start : start + _CHUNK]), start + 1):
                advance(done, "")
                yield result
