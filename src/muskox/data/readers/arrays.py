"""Images and labels that come as arrays: from a file, from Python, or from a named data set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from muskox.data import class_names, pixel_cache
from muskox.data.decoders import windowing
from muskox.data.images import Indices, Part, Pool, Survey, View, encode_names
from muskox.data.readers import array_checks
from muskox.data.readers.array_checks import Array, as_array, texts
from muskox.data.readers.array_files import NAMES, SUFFIX_OF, canonical_name
from muskox.data.readers.image_sets import Block, ImageSet
from muskox.data.request import PLAIN, Request
from muskox.errors import MuskoxError, some, suggestion


class Arrays:
    def __init__(
        self, given: Mapping[str, Any] | Sequence[ImageSet], request: Request = PLAIN
    ) -> None:
        image_sets = list(read_named(given, request) if isinstance(given, Mapping) else given)
        image_sets = _drop_unlabelled(image_sets)
        self._blocks = [each.pixels for each in image_sets]
        parts = np.repeat([int(p.part) for p in image_sets], [len(p.pixels) for p in image_sets])
        labels, classes = _encode_classes(image_sets, parts)
        sites, site_names = _encode_sites(image_sets, parts, request)
        grouped = any(p.groups is not None for p in image_sets) and request.group != "none"
        if request.group not in {"auto", "none"} and not grouped:
            raise MuskoxError(
                f"data.group is '{request.group}', but the data has no such column, and no files. "
                "Give each image's group as the array group_train."
            )
        groups, group_names = _encode(image_sets, "groups") if grouped else (None, [])
        self._outline = Pool(
            pixels=torch.empty(len(parts), 0, 0, 0, dtype=torch.uint8),
            labels=labels,
            parts=np.where(labels < 0, Part.UNUSED, parts),
            classes=classes,
            sites=sites,
            site_names=site_names,
            groups=groups,
            group_names=group_names,
        ).keep_classes(request.classes)

    def survey(self) -> Survey:
        every = self._blocks
        is_uniform = all(each.is_uniform and each.shape == every[0].shape for each in every)
        height, width = np.median([each.shape[1:] for each in every], axis=0)
        return Survey(
            max(each.shape[0] for each in every),
            (int(height), int(width)),
            is_uniform,
            len(self._outline.site_names),
            windowing.widest(each.window for each in every),
        )

    def labels(self) -> list[str]:
        return self._outline.classes

    def load(self, view: View) -> Pool:
        images = (image for each in self._blocks for image in each.fit(view))
        held, shape = sum(each.held_bytes for each in self._blocks), (view.channels, *view.size)
        pixels, release = pixel_cache.collect(images, len(self._outline.labels), shape, held)
        return replace(self._outline, pixels=pixels, release=release)


def read_named(arrays: Mapping[str, Any], request: Request) -> Iterator[ImageSet]:
    given = {canonical_name(str(name)) or name: value for name, value in arrays.items()}
    if len(given) < len(arrays):
        raise MuskoxError(f"Two of the arrays {some([*map(str, arrays)], 9)} mean the same.")
    parts = {p: s for p, s in SUFFIX_OF.items() if {f"x_{s}", f"y_{s}"} & given.keys()}
    needed = [f"x_{each}" for each in parts.values()] or ["x_train"]
    for name in (*needed, "y" + needed[0][1:]):
        if name not in given:
            raise MuskoxError(
                f"The data has no array '{name}'. It has {some([*map(str, arrays)]) or 'none'}; "
                "name them x_train, y_train, x_test and y_test."
            )
    if unknown := sorted(str(name) for name in arrays if canonical_name(str(name)) is None):
        raise MuskoxError(f"The array '{unknown[0]}' is not known. {suggestion(unknown[0], NAMES)}")
    given = {name: as_array(name, value) for name, value in given.items()}
    names, first = texts(given["class_names"]) if "class_names" in given else None, None
    for part, suffix in parts.items():
        block = Block(f"x_{suffix}", given[f"x_{suffix}"], has_window=request.has_window)
        if block.shape != (first := first or block).shape:
            raise MuskoxError(
                f"Images in x_{suffix} have shape {list(block.shape)}, but those in "
                f"{needed[0]} have {list(first.shape)}. Make them the same."
            )
        y, sites, groups = (
            _read_column(f"{kind}_{suffix}", given, len(block)) for kind in ("y", "client", "group")
        )
        yield ImageSet(f"x_{suffix}", part, block, y, sites, groups, names)


def _read_column(name: str, given: dict[str, Array], images: int) -> Array | None:
    if name not in given:
        return None
    if len(values := array_checks.labels(name, given[name])) != images:
        raise MuskoxError(
            f"x_{name.partition('_')[2]} has {images:,} images but {name} has {len(values):,} "
            "labels. Give one label for each image."
        )
    return values


def _drop_unlabelled(image_sets: list[ImageSet]) -> list[ImageSet]:
    bare = [image_set for image_set in image_sets if image_set.labels is None]
    if bare and (len(bare) == len(image_sets) or bare[0].part == Part.TRAIN):
        raise MuskoxError(f"{bare[0].name} has no labels. Give one label for each image.")
    if bare:
        class_names.warn_of_unlabelled(sum(len(image_set.pixels) for image_set in bare))
    return [image_set for image_set in image_sets if image_set.labels is not None]


def _encode(image_sets: list[ImageSet], column: str) -> tuple[Indices, list[str]]:
    found = [(getattr(each, column), len(each.pixels)) for each in image_sets]
    names = ([None] * n if values is None else map(str, values.tolist()) for values, n in found)
    return encode_names(name for each in names for name in each)


def _encode_sites(
    image_sets: list[ImageSet], parts: Indices, request: Request
) -> tuple[Indices | None, list[str]]:
    has_sites = any(image_set.sites is not None for image_set in image_sets)
    if request.split == "folders" and not has_sites:
        raise MuskoxError("data.split is 'folders', but the data names no clients. Use iid.")
    if not (request.take_sites(has_sites) and has_sites):
        return None, []
    codes, names = _encode(image_sets, "sites")
    if (training := codes[parts == Part.TRAIN]).min(initial=0) < 0:
        raise MuskoxError("Some training images have a client and some have none. Give each one.")
    known = class_names.sort_classes(names[code] for code in np.unique(training))
    position = {name: index for index, name in enumerate(known)}
    return np.array([*(position.get(name, -1) for name in names), -1])[codes], known


def _encode_classes(image_sets: list[ImageSet], parts: Indices) -> tuple[Indices, list[str]]:
    """A test image whose label stands for none gets -1."""
    given = [image_set.labels for image_set in image_sets if image_set.labels is not None]
    if len({y.dtype.kind for y in given}) > 1:
        raise MuskoxError("y_train and y_test must both be numbers, or both be text.")
    lists = {tuple(each.class_names) for each in image_sets if each.class_names}
    if len(lists) > 1:
        # Each ImageFolder numbers the classes that it has from 0.
        if bare := [each.name for each in image_sets if not each.class_names]:
            raise MuskoxError(f"{bare[0]} has no class names, and the others' differ. Add them.")
        given = [np.array([*(each.class_names or ()), ""])[each.labels] for each in image_sets]
    names = list(lists.pop()) if len(lists) == 1 else None
    y, labels = np.concatenate(given), np.full(len(parts), -1)
    trained, held = (set(map(str, np.unique(y[rows]))) for rows in (parts == 0, parts != 0))
    blank = class_names.find_placeholders(held, trained)
    kept = ~np.isin(y.astype(str), list(blank)) if blank else np.ones(len(y), bool)
    if not kept.any():
        raise MuskoxError("No image has a label. Give one label for each image.")
    if blank:
        class_names.warn_of_unlabelled(int((~kept).sum()))
    values, positions = np.unique(y[kept], return_inverse=True)
    classes = [str(value) for value in values]
    if names is not None:
        from_zero = not any(isinstance(each.pixels, Block) for each in image_sets)  # data sets do
        positions, classes = _match_names(values, names, from_zero)[positions], names
    elif values.dtype.kind == "U":
        classes = class_names.sort_classes(class_names.merge_spellings(classes).values())
        positions = np.array(class_names.positions(values.tolist(), classes))[positions]
    labels[kept] = positions
    return labels, classes


def _match_names(values: Array, names: list[str], from_zero: bool) -> Indices:
    """The position of each label among the names."""
    if len(set(names)) < len(names):
        raise MuskoxError("class_names holds a name twice. Give each class its own.")
    if values.dtype.kind == "U":
        if missing := sorted(set(values.tolist()) - set(names)):
            raise MuskoxError(f"class_names lacks the labels {some(missing)}. Add them.")
        return np.array([names.index(value) for value in values])
    if len(values) == len(names):
        return np.arange(len(names))
    firsts = [first for first in (0, 1) if first <= values[0] <= values[-1] < first + len(names)]
    if len(firsts) == 1 or (firsts and from_zero):
        return values.astype(np.int64) - firsts[0]
    raise MuskoxError(
        f"class_names has {len(names)} names, and the labels run from {values[0]} to {values[-1]}, "
        f"so they {'could count from 0 or from 1' if firsts else 'cannot be matched'}. Give the "
        "labels as text, or name only the classes that occur."
    )
