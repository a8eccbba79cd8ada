"""A folder of pictures as a source. A large one is decoded once, into a memory-mapped cache."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from muskox import cpu
from muskox.data import class_names, duplicates, pixel_cache
from muskox.data.decoders import image_files, windowing
from muskox.data.decoders.image_files import Frame, UnreadableError
from muskox.data.decoders.windowing import Extremes, Window
from muskox.data.images import Indices, Part, Pool, Shape, Survey, at_once
from muskox.data.readers.folder import file_tree, layout
from muskox.data.request import Request
from muskox.errors import MuskoxError, counted, some
from muskox.events import bar, warn

_SURVEYED, _DEEP_SURVEYED = 48, 200
_GREY_TOLERANCE = 4

T = TypeVar("T")


class Folder:
    def __init__(self, root: Path, request: Request) -> None:
        self._root, self._request = root, request
        listing = file_tree.list_files(root, scans=True)
        self.index, self._files = layout.build_index(listing, request), listing.pictures
        self._skipped: dict[int, str] = {}
        self._headers = np.zeros((len(self._files), 3), np.int32)  # height, width, is deep
        # Headers come first, so that a file past the limit is refused before any long work.
        with (
            image_files.own_pixel_limit(),
            bar("Checking pictures", len(self.index.used)) as advance,
        ):
            for done, row in enumerate(map(int, self.index.used), 1):
                try:
                    self._headers[row] = image_files.header(self._path(row))
                except UnreadableError as error:
                    self._skipped[row] = _escape_bytes(str(error))
                if not done % 256:
                    advance(done, "")
        self._opened_rows = self._readable()

    @property
    def pixel_count(self) -> int:
        return int(self._headers[:, :2].prod(1, dtype=np.int64).sum())

    def survey(self) -> Survey:
        rows, colour = self._opened_rows, False
        window = windowing.choose([*self.extremes.values()])
        if not self._request.has_window and (
            flat := windowing.describe_flat(self.extremes, window)
        ):
            raise MuskoxError(flat)
        with image_files.own_pixel_limit():
            for row in rows[:: max(1, len(rows) // _SURVEYED)].tolist():
                small = self._decode(row, (3, 16, 16), window)
                if colour := small is not None and np.ptp(small, axis=0).max() > _GREY_TOLERANCE:
                    break
        height, width = np.median(self._headers[rows, :2], axis=0)
        size = int(height), int(width)
        return Survey(3 if colour else 1, size, False, len(self._sites(rows)), window)

    def labels(self) -> list[str]:
        return self.index.labels.among(self._opened_rows)

    @cached_property
    def extremes(self) -> dict[str, Extremes]:
        """For some deep pictures: the lowest and highest value, and the window that suits it."""

        def measure(row: int) -> Extremes | None:
            with suppress(UnreadableError):  # it is reported when it is decoded
                return image_files.extremes(self._path(row))
            return None

        deep = sample_evenly(np.flatnonzero(self._headers[:, 2]), _DEEP_SURVEYED).tolist()
        with image_files.own_pixel_limit():
            found = zip(deep, _map_in_threads(measure, [deep]), strict=True)
            return {file_tree.normalise(self._files[row]): each for row, each in found if each}

    def load(
        self,
        channels: int,
        size: tuple[int, int],
        window: Window | None = None,
        frame: Frame | None = None,
    ) -> Pool:
        pixels, release = self._pixels(self._opened_rows, (channels, *size), window, frame)
        pool = replace(self.outline(window), pixels=pixels, release=release)
        if self._request.labelled:
            pool = duplicates.drop_conflicts(pool)
        return pool

    def sample(
        self, count: int, shape: Shape, window: Window | None, frame: Frame | None = None
    ) -> tuple[Indices, Tensor]:
        """Some pictures from all over the folder, with their positions in the `outline`."""
        pixels, _ = self._pixels(
            rows := sample_evenly(self._opened_rows, count), shape, window, frame
        )
        return np.flatnonzero(np.isin(self._readable(), rows)), pixels

    def outline(self, window: Window | None) -> Pool:
        """All but the pixels."""
        index, rows = self.index, self._readable()
        skipped = [
            _escape_bytes(f"{self._path(row)} ({why})")
            for row, why in sorted(self._skipped.items())
        ]
        self._warn_of_faults(skipped, window)
        names = index.labels.among(rows)
        spelt = class_names.merge_spellings(names)
        classes, sites = class_names.sort_classes(spelt.values()), self._sites(rows)
        position = {name: number for number, name in enumerate(classes)}
        pool = Pool(
            pixels=torch.empty(len(rows), 0, 0, 0, dtype=torch.uint8),
            labels=index.labels.positions(rows, {k: position[v] for k, v in spelt.items()}),
            parts=index.parts[rows].astype(np.int64),
            classes=classes,
            sites=index.sites.positions(rows, {name: n for n, name in enumerate(sites)})
            if sites or self._request.split == "folders"
            else None,
            site_names=sites,
            skipped=skipped,
            groups=index.groups.codes[rows].astype(np.int64) if index.grouped_by else None,
            group_names=index.groups.names,
            files=[file_tree.normalise(self._files[row]) for row in rows.tolist()],
            is_deep=bool(self._headers[:, 2].any()),
            may_repeat=True,
        )
        return pool.keep_classes(self._request.classes)

    def _path(self, row: int) -> Path:
        return self._root / self._files[row]

    def _sites(self, rows: Indices) -> list[str]:
        return self.index.sites.among(rows[self.index.parts[rows] == Part.TRAIN])

    def _warn_of_faults(self, skipped: list[str], window: Window | None) -> None:
        if skipped:
            warn(f"Skipped {counted(len(skipped), 'unreadable picture')}: {some(skipped, 20)}.")
        if flat := windowing.describe_flat(self.extremes, window):
            warn(flat)

    def _readable(self) -> Indices:
        used, sites = self.index.used, self.index.sites
        rows = used[~np.isin(used, list(self._skipped))]
        if not len(rows):
            row, reason = min(self._skipped.items())
            raise MuskoxError(
                f"No picture in {self._root} can be read. For {self._path(row)}: {reason}."
            )
        if lost := set(self._sites(used)) - set(self._sites(rows)):
            row = min(row for row in self._skipped if sites[row] in lost)
            raise MuskoxError(
                f"No training picture of the site '{sites[row]}' can be read. For "
                f"{self._path(row)}: {self._skipped[row]}. Repair its pictures, or remove its "
                "folder."
            )
        return rows

    def _decode(
        self, row: int, shape: Shape, window: Window | None, frame: Frame | None = None
    ) -> NDArray[np.uint8] | None:
        try:
            return image_files.decode(self._path(row), shape[0], shape[1:], window, frame)
        except UnreadableError as error:
            self._skipped[row] = _escape_bytes(str(error))
            return None

    def _pixels(
        self, rows: Indices, shape: Shape, window: Window | None, frame: Frame | None
    ) -> tuple[Tensor, Callable[[], None]]:
        with image_files.own_pixel_limit():
            return pixel_cache.collect(
                self._decode_all(rows, shape, window, frame), len(rows), shape
            )

    def _decode_all(
        self, rows: Indices, shape: Shape, window: Window | None, frame: Frame | None
    ) -> Iterator[NDArray[np.uint8]]:
        step = at_once(shape)
        chunks = (rows[at : at + step].tolist() for at in range(0, len(rows), step))
        images = _map_in_threads(lambda row: self._decode(row, shape, window, frame), chunks)
        with bar("Reading pictures", len(rows)) as advance:
            for done, (row, image) in enumerate(zip(map(int, rows), images, strict=True), 1):
                if image is not None:
                    self._skipped.pop(row, None)  # the survey may have tried another window
                    yield image
                if not done % step:
                    advance(done, "")
        self._readable()


def sample_evenly(rows: Indices, most: int) -> Indices:
    return rows if len(rows) <= most else rows[np.arange(most) * len(rows) // most]


def _map_in_threads(work: Callable[[int], T], chunks: Iterable[Sequence[int]]) -> Iterator[T]:
    # More threads would hold too many full-size photos at once.
    with ThreadPoolExecutor(min(8, cpu.cores())) as pool:
        for chunk in chunks:
            yield from pool.map(work, chunk)


def _escape_bytes(name: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8, which JSON could not hold."""
    return os.fsencode(name).decode(errors="backslashreplace")
