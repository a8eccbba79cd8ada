"""A folder of pictures as a source."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from muskox import cpu
from muskox.data import class_names, duplicates, pixel_cache
from muskox.data.decoders import image_files, windowing
from muskox.data.decoders.image_files import UnreadableError
from muskox.data.decoders.windowing import Extremes, Window
from muskox.data.images import Indices, Part, Pool, Survey, View, at_once
from muskox.data.readers.folder import file_tree, readings
from muskox.data.readers.folder.index import convert, list_names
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
        self.index, self._files = readings.decide(listing, request), listing.pictures
        self._skipped: dict[int, str] = {}
        self._headers = np.zeros((len(self._files), 3), np.int32)  # height, width, is deep
        # Headers come first, so that a file past the limit is refused before any long work.
        used = self.index.used
        with image_files.own_pixel_limit(), bar("Checking pictures", len(used)) as advance:
            for done, row in enumerate(map(int, used), 1):
                try:
                    self._headers[row] = image_files.header(self._path(row))
                except UnreadableError as error:
                    self._skipped[row] = str(error)
                if not done % 256:
                    advance(done, "")
        self._opened_rows = self._readable()
        self._deep_rows = sample_evenly(np.flatnonzero(self._headers[:, 2]), _DEEP_SURVEYED)

    @property
    def pixel_count(self) -> int:
        return int(self._headers[:, :2].prod(1, dtype=np.int64).sum())

    def survey(self) -> Survey:
        rows, colour = self._opened_rows, False
        window = windowing.choose([*self.extremes.values()])
        homes = {file_tree.normalise(self._files[r]): self.index.sites[r] for r in self._deep_rows}
        by_site = {
            site: windowing.choose([v for k, v in self.extremes.items() if homes[k] == site])
            for site in sorted({*homes.values()} - {""})
        }
        doubt = windowing.describe_depths(by_site) or windowing.describe_flat(self.extremes, window)
        with image_files.own_pixel_limit():
            for row in rows[:: max(1, len(rows) // _SURVEYED)].tolist():
                small = self._decode(row, View(3, (16, 16), window))
                if colour := small is not None and np.ptp(small, axis=0).max() > _GREY_TOLERANCE:
                    break
        height, width = np.median(self._headers[rows, :2], axis=0)
        size = int(height), int(width)
        return Survey(3 if colour else 1, size, False, len(self._sites(rows)), window, doubt)

    def labels(self) -> list[str]:
        return list_names(self.index.labels[self._opened_rows])

    @cached_property
    def extremes(self) -> dict[str, Extremes]:
        """For some deep pictures: the lowest and highest value, and the window that suits it."""

        def measure(row: int) -> Extremes | None:
            with suppress(UnreadableError):  # it is reported when it is decoded
                return image_files.extremes(self._path(row))
            return None

        found = _visit(measure, self._deep_rows, _DEEP_SURVEYED) if len(self._deep_rows) else ()
        return {file_tree.normalise(self._files[row]): each for row, each in found if each}

    def load(self, view: View) -> Pool:
        pixels, release = self._pixels(self._opened_rows, view)
        pool = replace(self.outline(view.window), pixels=pixels, release=release)
        return duplicates.drop_conflicts(pool) if self._request.labelled else pool

    def sample(self, count: int, view: View) -> tuple[Indices, Tensor]:
        """Some pictures from all over the folder, with their positions in the `outline`."""
        rows = sample_evenly(self._opened_rows, count)
        pixels, _ = self._pixels(rows, view)
        return np.flatnonzero(np.isin(self._readable(), rows)), pixels

    def outline(self, window: Window | None) -> Pool:
        """All but the pixels."""
        index, rows = self.index, self._readable()
        reasons = (f"{self._path(row)} ({why})" for row, why in sorted(self._skipped.items()))
        if skipped := [*map(file_tree.normalise, reasons)]:
            warn(f"Skipped {counted(len(skipped), 'unreadable picture')}: {some(skipped, 20)}.")
        if flat := windowing.describe_flat(self.extremes, window):
            warn(flat)
        spelt = class_names.merge_spellings(list_names(index.labels[rows]))
        classes, sites = class_names.sort_classes(spelt.values()), self._sites(rows)
        label, site = ({name: n for n, name in enumerate(each)} for each in (classes, sites))
        homes = convert(index.sites[rows], lambda name: site.get(name, -1), np.int64)
        pool = Pool(
            pixels=torch.empty(len(rows), 0, 0, 0, dtype=torch.uint8),
            labels=convert(index.labels[rows], lambda name: label[spelt[name]], np.int64),
            parts=index.parts[rows],
            classes=classes,
            sites=homes if sites else None,
            site_names=sites,
            skipped=skipped,
            groups=index.groups[rows] if index.grouped_by else None,
            group_names=index.group_names,
            files=[file_tree.normalise(self._files[row]) for row in rows.tolist()],
            is_deep=bool(self._headers[:, 2].any()),
        )
        return pool.keep_classes(self._request.classes)

    def _path(self, row: int) -> Path:
        return self._root / self._files[row]

    def _sites(self, rows: Indices) -> list[str]:
        return list_names(self.index.sites[rows[self.index.parts[rows] == Part.TRAIN]])

    def _readable(self) -> Indices:
        used, sites = self.index.used, self.index.sites
        rows = used[~np.isin(used, list(self._skipped))]
        if (lost := {*self._sites(used)} - {*self._sites(rows)}) or not len(rows):
            row = min(row for row in self._skipped if not lost or sites[row] in lost)
            which = f"training picture of the site '{sites[row]}'" if len(rows) else "picture"
            raise MuskoxError(
                f"No {which} in {self._root} can be read. For {self._path(row)}: "
                f"{self._skipped[row]}. Repair the pictures, or remove their folder."
            )
        return rows

    def _decode(self, row: int, view: View) -> NDArray[np.uint8] | None:
        try:
            return image_files.decode(self._path(row), *view)
        except UnreadableError as error:
            self._skipped[row] = str(error)
            return None

    def _pixels(self, rows: Indices, view: View) -> tuple[Tensor, Callable[[], None]]:
        def decode_all() -> Generator[NDArray[np.uint8], None, None]:
            for row, image in _visit(partial(self._decode, view=view), rows, at_once(shape)):
                if image is not None:
                    self._skipped.pop(row, None)  # the survey may have tried another window
                    yield image
            self._readable()

        shape = (view.channels, *view.size)
        with closing(decode_all()) as images:
            return pixel_cache.collect(images, len(rows), shape)


def sample_evenly(rows: Indices, most: int) -> Indices:
    return rows if len(rows) <= most else rows[np.arange(most) * len(rows) // most]


def _visit(work: Callable[[int], T], rows: Indices, step: int) -> Iterator[tuple[int, T]]:
    """Each row with its result, `step` at a time. More threads would hold too many photos."""
    threads, lifted = ThreadPoolExecutor(min(8, cpu.cores())), image_files.own_pixel_limit()
    with threads, lifted, bar("Reading pictures", len(rows)) as advance:
        for at in range(0, len(rows), step):
            batch = rows[at : at + step].tolist()
            yield from zip(batch, threads.map(work, batch), strict=True)
            advance(at + len(batch), "")
