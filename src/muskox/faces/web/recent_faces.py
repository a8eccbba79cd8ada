"""The faces that the door saw last. They are kept in memory only."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from PIL import Image

from muskox.faces.matching.matcher import Match

KEPT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class RecentFace:
    crop: Image.Image
    match: Match
    time: float = field(default_factory=lambda: time.time())
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def is_old(self) -> bool:
        return self.time < time.time() - KEPT_SECONDS


class RecentFaces:
    def __init__(self, most: int) -> None:
        self.most, self.is_on = most, most > 0
        self._kept: deque[RecentFace] = deque(maxlen=most)
        self._lock = threading.Lock()

    def add(self, faces: Iterable[RecentFace]) -> None:
        with self._lock:
            if self.is_on:
                self._kept.extendleft(faces)

    def newest_first(self) -> list[RecentFace]:
        with self._lock:
            return list(self._kept)

    def forget(self, condition: Callable[[RecentFace], bool]) -> None:
        with self._lock:
            self._kept = deque((each for each in self._kept if not condition(each)), self.most)

    def switch(self, on: bool) -> None:
        self.is_on = on and self.most > 0
        self.forget(lambda _: not self.is_on)
