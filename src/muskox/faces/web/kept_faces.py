"""Faces that are kept for a while, in memory only: the door's last, or those of an upload."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from muskox.faces.matching.matcher import Match, Matcher
from muskox.serving.predictor import Floats


@dataclass(eq=False)
class KeptFace:
    crop: Image.Image
    vector: Floats
    match: Match
    time: float = field(default_factory=lambda: time.time())
    id: str = field(default_factory=lambda: secrets.token_hex(8))


class KeptFaces:
    def __init__(self, most: int, seconds: float) -> None:
        self.most, self.is_on, self._seconds = most, most > 0, seconds
        self._kept: deque[KeptFace] = deque(maxlen=most)
        self._lock = threading.Lock()

    def add(self, faces: Iterable[KeptFace]) -> None:
        with self._lock:
            if self.is_on:
                self._kept.extendleft(faces)

    def newest_first(self) -> list[KeptFace]:
        with self._lock:
            return list(self._kept)

    def match_again(self, matcher: Matcher) -> None:
        if faces := self.newest_first():
            matches = matcher.match(np.array([face.vector for face in faces]))
            for face, match in zip(faces, matches, strict=True):
                face.match = match

    def forget(self, ids: Container[str]) -> None:
        with self._lock:
            self._kept = deque((face for face in self._kept if face.id not in ids), self.most)

    def forget_old(self) -> None:
        oldest = time.time() - self._seconds
        self.forget({face.id for face in self.newest_first() if face.time < oldest})

    def switch(self, on: bool) -> None:
        with self._lock:
            self.is_on = on and self.most > 0
            if not self.is_on:
                self._kept.clear()
