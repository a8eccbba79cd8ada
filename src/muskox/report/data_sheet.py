"""What `muskox data` finds, for its text, its JSON and its page."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muskox.data.decoders import windowing
from muskox.data.decoders.windowing import Window
from muskox.errors import counted, some

Counts = dict[str, int]  # by class


@dataclass(frozen=True)
class Shown:
    title: str
    pixels: NDArray[np.float32]
    files: list[str]


@dataclass(frozen=True, kw_only=True)
class DataSheet:
    source: str
    images: int
    decoded: int  # fewer than the images, where a large folder was sampled
    classes: list[str]
    counts: Counts
    sites: dict[str, Counts]
    parts: dict[str, Counts]
    clients: dict[str, int]  # their training images
    tables: list[str]
    groups: int | None
    grouped_by: str | None
    input_shape: tuple[int, int, int]
    stored_range: Window | None  # of the deep pictures
    window: Window | None
    pixel_range: tuple[int, int]  # as the model gets them
    skipped: list[str]
    shown: list[Shown]

    def plain(self) -> dict[str, Any]:
        return {
            each.name: getattr(self, each.name) for each in fields(self) if each.name != "shown"
        }

    @property
    def columns(self) -> dict[str, Counts]:
        """Those of the table of classes. A site may be called "test" too."""
        sites = list(self.sites.items())[:8]
        return {"all": self.counts} | {f"at {k}": v for k, v in sites} | self.parts

    @property
    def facts(self) -> dict[str, str]:
        channels, height, width = self.input_shape
        pixels = f"{windowing.show(self.pixel_range)} of 255"
        if self.window:
            stored = (
                f"stored from {windowing.show(self.stored_range)}; " if self.stored_range else ""
            )
            pixels = f"{stored}the window {windowing.show(self.window)} gives {pixels}"
        sizes = [f"{name} {count:,}" for name, count in self.clients.items()]
        by = f", by {self.grouped_by}" if self.grouped_by else ""
        found = {
            "Images": f"{self.images:,} of {counted(len(self.classes), 'class', 'classes')}, read "
            f"as {'grey' if channels == 1 else 'colour'} at {height}x{width}",
            "Labels": f"from {some(sorted(set(self.tables)))}" if self.tables else "",
            "Sites" if self.sites else "Clients": f"{some(sizes, 8)}, in training images"
            * bool(sizes),
            "Groups": f"{self.groups:,}{by}" if self.groups else "none: each image stands alone",
            "Pixels": pixels,
            "Skipped": counted(len(self.skipped), "unreadable picture") if self.skipped else "none",
            "Checked": f"every header, and the pixels of {self.decoded:,}. Training reads them "
            "all, and may skip more or split a little otherwise"
            if self.decoded < self.images
            else "",
        }
        return {name: text for name, text in found.items() if text}
