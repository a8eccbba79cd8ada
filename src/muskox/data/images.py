"""Labelled images in memory, as uint8."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from muskox.config.values import AUTO
from muskox.data import class_names
from muskox.data.decoders.image_files import Frame
from muskox.data.decoders.windowing import Window
from muskox.errors import MuskoxError

Indices = NDArray[np.int64]
Shape = tuple[int, int, int]  # channels, height, width
_CHUNK_VALUES = 2**24


def at_once(shape: Sequence[int], most: int = 256) -> int:
    """How many images of this shape to handle in one go, so that large ones take no more memory."""
    return max(1, min(most, _CHUNK_VALUES // math.prod(shape)))


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def encode_names(names: Iterable[str | None]) -> tuple[Indices, list[str]]:
    """Each name's position among the names in order, or -1 for None; and those names."""
    seen: dict[str | None, int] = {None: -1}
    first = np.fromiter((seen.setdefault(name, len(seen) - 1) for name in names), np.int64)
    known = sorted(name for name in seen if name is not None)
    lookup = np.full(len(seen), -1)
    lookup[[seen[name] for name in known]] = np.arange(len(known))
    return lookup[first], known


def _beside(indices: Tensor | slice, values: Tensor) -> Tensor | slice:
    return indices if isinstance(indices, slice) else indices.to(values.device)


class Part(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    UNUSED = 3


@dataclass(frozen=True)
class Images:
    """Some rows of an array of pixels. Selections share that array, which may be memory-mapped."""

    pixels: Tensor
    rows: Tensor
    labels: Tensor
    gains: Tensor | None = None  # a brightness factor for each row
    release: Callable[[], None] = lambda: None
    sites: Tensor | None = None  # the client whose own each row is, or -1
    groups: Tensor | None = None  # each row's patient, or -1

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Tensor | slice) -> "Images":
        names = ("rows", "labels", "gains", "sites", "groups")
        each: dict[str, Any] = {k: v for k in names if (v := getattr(self, k)) is not None}
        return replace(self, **{k: v[_beside(indices, v)] for k, v in each.items()})

    def with_copies(self, gains: list[float]) -> "Images":
        """These images, and a copy of them at each brightness."""
        times = len(gains) + 1
        each = torch.tensor([1.0, *gains]).repeat_interleave(len(self))
        return replace(self.take(torch.arange(len(self)).repeat(times)), gains=each)

    def batch(self, indices: Tensor | slice, device: torch.device) -> tuple[Tensor, Tensor]:
        """Float images in [0, 1], and their labels."""
        x = self.pixels.index_select(0, self.rows[indices])
        self.release()
        if x.dtype == torch.uint8:
            x = x.to(device).float().div_(255)
        else:
            x = x.float().to(device).clamp_(0, 1)  # Apple's GPUs take no float64
        if self.gains is not None:
            x = x.mul_(self.gains[indices].to(device).view(-1, 1, 1, 1)).clamp_(max=1)
        return x.contiguous(), self.labels[_beside(indices, self.labels)].to(device)

    def batches(self, size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        return (self.batch(slice(at, at + size), device) for at in range(0, len(self), size))

    def hashes(self) -> Tensor:
        """63 bits for each image, the same for the same pixels."""
        found = []
        for rows in self.rows.split(at_once(self.pixels.shape[1:])):
            for image in self.pixels.index_select(0, rows).cpu().numpy():
                found.append(_hash(image.tobytes()))
            self.release()
        return torch.tensor(found, dtype=torch.long)


@dataclass(frozen=True)
class Pool:
    """Everything that a source holds, before it is divided."""

    pixels: Tensor  # uint8 [N,C,H,W]
    labels: Indices
    parts: Indices  # the `Part` that the source puts each image in
    classes: list[str]
    sites: Indices | None = None
    site_names: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    groups: Indices | None = None  # images with the same number stay on one side of every split
    group_names: Sequence[str] = ()
    files: Sequence[str] | None = None  # each image's path in its folder
    is_deep: bool = False  # whether any of those has over 8 bits
    release: Callable[[], None] = lambda: None  # frees the pages of a mapped file

    @property
    def group_count(self) -> int | None:
        return None if self.groups is None else len(np.unique(self.groups[self.groups >= 0]))

    def group_hashes(self, rows: Indices) -> Tensor:
        """63 bits for each of these images' groups, or -1 where it has none."""
        hashes = torch.tensor([*(_hash(f"group {n}".encode()) for n in self.group_names), -1])
        return hashes[np.full(len(rows), -1) if self.groups is None else self.groups[rows]]

    def name_units(self, rows: Indices) -> NDArray[np.object_]:
        """What a split knows these rows by: their group, their path at their site, or pixels."""
        names, sites = np.full(len(self.labels), "", object), [*self.site_names, ""]
        if self.files is None:
            names[rows] = self.select(rows).hashes().numpy().astype(str).tolist()
        for row in rows.tolist():
            if self.groups is not None and self.groups[row] >= 0:
                names[row] = f"group {self.group_names[self.groups[row]]}"
            elif self.files:
                site = sites[-1 if self.sites is None else self.sites[row]]
                names[row] = f"/{self.files[row]}".replace(f"/{site}/", "/", 1)
        return names

    def select(self, rows: Indices) -> Images:
        marks = {"labels": self.labels, "sites": self.sites, "groups": self.groups}
        own = {name: torch.from_numpy(a[rows]) for name, a in marks.items() if a is not None}
        return Images(self.pixels, torch.from_numpy(rows), release=self.release, **own)

    def relabelled(self, classes: list[str]) -> "Pool":
        """Labels are matched by name. A class that is not in the list gets -1."""
        lookup = np.array([*class_names.positions(self.classes, classes), -1])
        return replace(self, labels=lookup[self.labels], classes=classes)

    def keep_classes(self, classes: Sequence[str]) -> "Pool":
        """Only those in `data.classes`, in its order, where that is set."""
        if not classes:
            return self
        labels = np.array([*class_names.match_list(self.classes, classes), -1])[self.labels]
        parts = np.where(labels < 0, Part.UNUSED, self.parts)
        return replace(self, labels=labels, parts=parts, classes=class_names.strip_aliases(classes))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.classes, self.pixels.shape]).encode())
        for chunk in self.pixels.split(at_once(self.pixels.shape[1:])):
            digest.update(chunk.numpy().data)
            self.release()
        for array in (self.labels, self.parts, self.sites, self.groups):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Survey:
    """What can be learnt about a source before all of it is read."""

    channels: int
    size: tuple[int, int]  # of a typical image
    uniform: bool  # arrays have one size already
    sites: int = 0
    window: Window | None = None  # the one that suits its deep images, if it has any
    doubt: str | None = None  # why the user must choose the window

    def refuse_doubt(self, setting: object) -> None:
        if self.doubt and setting == AUTO:
            raise MuskoxError(self.doubt)


class View(NamedTuple):
    """How a source's pictures become a model's input."""

    channels: int
    size: tuple[int, int]
    window: Window | None = None
    frame: Frame | None = None


class Source(Protocol):
    def survey(self) -> Survey: ...

    def labels(self) -> list[str]:
        """The names of its classes, without reading its images."""

    def load(self, view: View) -> Pool: ...
