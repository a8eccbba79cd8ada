"""Images and labels that come as arrays: from a file, from Python, or from a named data set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from muskox.data import class_names, pixel_cache, texts
from muskox.data.decoders import windowing
from muskox.data.pool import Indices, Part, Pool, Survey, View
from muskox.data.readers import array_checks
from muskox.data.readers.array_checks import Array, as_array
from muskox.data.readers.array_files import NAMES, SUFFIX_OF, canonical_name
from muskox.data.readers.image_sets import ImageSet, find_window
from muskox.data.request import PLAIN, Request
from muskox.errors import MuskoxError, counted, some, suggestion
from muskox.events import warn

_ROLES = {"y": "label", "client": "site", "group": "group"}


class Arrays:
    def __init__(
        self, given: Mapping[str, Any] | Sequence[ImageSet], request: Request = PLAIN
    ) -> None:
        every = read_named(given, request) if isinstance(given, Mapping) else [*given]
        self._sets = sets = _drop_unlabelled(every)
        parts = np.repeat([int(each.part) for each in sets], [len(each.shapes) for each in sets])
        labels, classes = _encode_classes(sets, parts)
        pool = Pool(labels, np.where(labels < 0, Part.UNUSED, parts), classes)
        sites, groups = _gather(sets, "site"), _gather(sets, "group")
        if request.split == "folders" and not sites.any():
            raise MuskoxError("data.split is 'folders', but the data names no clients. Use iid.")
        if request.take_sites(bool(sites.any())) and sites.any():
            if not (trained := (sites := texts.unify_sites(sites))[parts == Part.TRAIN]).all():
                raise MuskoxError("Some training images have no client. Give each one.")
            pool.site_names = class_names.sort_classes(trained)
            pool.sites = texts.encode(sites, pool.site_names)
        if request.group != "none" and (groups := texts.unify(groups, texts.identify_group)).any():
            pool.group_names = texts.list_names(groups)
            pool.groups = texts.encode(groups, pool.group_names)
        elif request.group not in {"auto", "none"}:
            raise MuskoxError("data.group names no column of the data. Add the array group_train.")
        self._outline = pool.keep_classes(request.classes)

    def survey(self) -> Survey:
        shapes = [shape for each in self._sets for shape in each.shapes]
        window = windowing.widest(each.window for each in self._sets)
        found = self._outline.survey(max(shapes)[0], np.array(shapes)[:, 1:], window)
        return replace(found, uniform=len({*shapes}) == 1)

    def labels(self) -> list[str]:
        return self._outline.classes

    def load(self, view: View) -> Pool:
        images = (image for each in self._sets for image in each.fit(view))
        held, shape = sum(each.held_bytes for each in self._sets), (view.channels, *view.size)
        pixels, release = pixel_cache.collect(images, len(self._outline.labels), shape, held)
        return replace(self._outline, pixels=pixels, release=release)


def read_named(arrays: Mapping[str, Any], request: Request) -> list[ImageSet]:
    given = {canonical_name(str(name)) or name: value for name, value in arrays.items()}
    held = some([*map(str, arrays)], 9) or "none"
    if len(given) < len(arrays):
        raise MuskoxError(f"Two of the arrays {held} mean the same.")
    parts = {p: s for p, s in SUFFIX_OF.items() if {f"x_{s}", f"y_{s}"} & given.keys()}
    needed = [f"x_{each}" for each in parts.values()] or ["x_train"]
    if lacking := [name for name in (*needed, "y" + needed[0][1:]) if name not in given]:
        fault = f"The data has no array '{lacking[0]}'. It has {held}"
        raise MuskoxError(f"{fault}; name them x_train, y_train, x_test and y_test.")
    if unknown := sorted(str(name) for name in arrays if canonical_name(str(name)) is None):
        raise MuskoxError(f"The array '{unknown[0]}' is not known. {suggestion(unknown[0], NAMES)}")
    given = {name: as_array(name, value) for name, value in given.items()}
    sets = [_read_part(part, given, request) for part in parts]
    if odd := [each for each in sets if each.shapes[0] != sets[0].shapes[0]]:
        raise MuskoxError(
            f"Images in {odd[0].name} have shape {list(odd[0].shapes[0])}, but those in "
            f"{sets[0].name} have {list(sets[0].shapes[0])}. Make them the same."
        )
    return sets


def _read_part(part: Part, given: dict[str, Array], request: Request) -> ImageSet:
    x = array_checks.channels_first(name := f"x_{SUFFIX_OF[part]}", given[name])
    if not (window := find_window(x, has_window=request.has_window)):
        array_checks.check_range(name, x)
    columns = {}
    for key, role in ((f"{kind}_{SUFFIX_OF[part]}", role) for kind, role in _ROLES.items()):
        if key in given:
            columns[role] = values = array_checks.labels(key, given[key])
            if len(values) != len(x):
                raise MuskoxError(f"{name} has {len(x):,} images but {key} has {len(values):,}.")
    names = array_checks.texts(given["class_names"]) if "class_names" in given else None
    shapes = [x.shape[1:]] * len(x)
    return ImageSet(name, lambda: [x], shapes, window, columns, names, part, x.nbytes)


def _drop_unlabelled(sets: list[ImageSet]) -> list[ImageSet]:
    bare = [each for each in sets if "label" not in each.columns]
    if bare and (len(bare) == len(sets) or bare[0].part == Part.TRAIN):
        raise MuskoxError(f"{bare[0].name} has no labels. Give one label for each image.")
    if bare:
        class_names.warn_of_unlabelled(sum(len(each.shapes) for each in bare))
    return [each for each in sets if "label" in each.columns]


def _gather(sets: list[ImageSet], role: str) -> texts.Texts:
    found = (each.columns.get(role, np.full(len(each.shapes), "")).astype(str) for each in sets)
    return np.concatenate([*found]).astype(object)


def _encode_classes(sets: list[ImageSet], parts: Indices) -> tuple[Indices, list[str]]:
    """An image whose label stands for none gets -1."""
    given = [each.columns["label"] for each in sets]
    if len({y.dtype.kind for y in given}) > 1:
        raise MuskoxError("y_train and y_test must both be numbers, or both be text.")
    lists = {tuple(each.class_names) for each in sets if each.class_names}
    if len(lists) > 1:  # each ImageFolder numbers the classes that it has from 0
        given = [*map(_spell_labels, sets)]
    y, labels = np.concatenate(given), np.full(len(parts), -1)
    trained, held = (set(map(str, np.unique(y[rows]))) for rows in (parts == 0, parts != 0))
    is_blank = np.isin(y.astype(str), ["", *class_names.find_placeholders(held, trained)])
    if is_blank.all():
        raise MuskoxError("No image has a label. Give one label for each image.")
    if count := int(is_blank[parts == Part.TRAIN].sum()):
        warn(f"Left out {counted(count, 'image')} without a label.")
    if count := int(is_blank[parts != Part.TRAIN].sum()):
        class_names.warn_of_unlabelled(count)
    values, positions = np.unique(y[~is_blank], return_inverse=True)
    classes = [str(value) for value in values]
    if len(lists) == 1:
        classes, from_zero = [*lists.pop()], not any(s.held_bytes for s in sets)  # data sets do
        positions = _match_names(values, classes, from_zero)[positions]
    elif values.dtype.kind == "U":
        classes = class_names.sort_classes(class_names.merge_spellings(classes).values())
        positions = np.array(class_names.positions(values.tolist(), classes))[positions]
    labels[~is_blank] = positions
    return labels, classes


def _spell_labels(images: ImageSet) -> Array:
    """As text, by the set's own class names. -1 is no label."""
    y, names = images.columns["label"], images.class_names
    if not names:
        raise MuskoxError(f"{images.name} has no class names, and the others' differ. Add them.")
    if y.dtype.kind == "U":
        return y
    if y.min() < -1 or y.max() >= len(names):
        raise MuskoxError(
            f"{images.name} has {len(names)} class names, {some(names)}, and labels from {y.min()} "
            f"to {y.max()}. Count them from 0, or give them as text."
        )
    spelt: Array = np.array([*names, ""])[y]
    return spelt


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
