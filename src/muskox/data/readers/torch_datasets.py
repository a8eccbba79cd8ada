"""A torch Dataset or DataLoader, or a Hugging Face data set, read an image at a time."""

import sys
from collections.abc import Generator, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from functools import lru_cache
from itertools import islice, zip_longest
from typing import Any

import numpy as np
from PIL import Image
from torch.utils import data as torch_data
from torch.utils.data import IterableDataset

from muskox import rng
from muskox.data import class_names
from muskox.data.decoders import image_files, windowing
from muskox.data.decoders.windowing import Window
from muskox.data.images import Part, Shape, View
from muskox.data.readers import array_checks, image_sets
from muskox.data.readers.array_checks import Array, as_array
from muskox.data.readers.image_sets import ImageSet
from muskox.data.readers.tables import columns
from muskox.data.request import Request
from muskox.errors import MuskoxError, some

Item = dict[str, Any]  # by role. "file" is the image
_AT_RANDOM = (
    "gives its images at random, and muskox reads each once. Take random transforms and shuffling "
    "out, and augment with training.shift, flip and jitter."
)


def is_dataset(value: object) -> bool:
    hub = sys.modules.get("datasets")
    kinds = [getattr(hub, name, None) for name in ("Dataset", "IterableDataset")]
    return isinstance(value, (torch_data.Dataset, torch_data.DataLoader, *filter(None, kinds)))


def read(name: str, dataset: Any, request: Request) -> Iterator[ImageSet]:
    """Each data set in a concatenation may number its classes in its own way."""
    if isinstance(dataset, torch_data.ConcatDataset):
        yield from (part for each in dataset.datasets for part in read(name, each, request))
        return
    stream = ItemReader(name, dataset, request)
    found = {
        role: array_checks.labels(f"The {role}s of {name}", as_array(name, values))
        for role, values in stream.columns.items()
    }
    y, sites, groups = map(found.get, ("label", "site", "group"))
    yield ImageSet(name, Part.TRAIN, stream, y, sites, groups, _find_class_names(dataset, request))


def as_arrays(dataset: Any, classes: Sequence[str]) -> tuple[list[Array], Array]:
    """The images as they are, for a model that has no size of its own to fit them to.

    Where the model and the data set both name their `classes`, labels are matched by name.
    """
    x, y = [], []
    with rng.fork_all(0):
        for item in _items("x", dataset, Request()):
            image = item["file"]
            if isinstance(image, Image.Image):
                image = image_files.decode(image, _channels(image), image.size[::-1])
            if "label" not in item:
                raise MuskoxError("x gives images without labels. Give (image, label) pairs.")
            x.append(as_array("x", image))
            y.append(as_array("y", item["label"]))
    labels = array_checks.labels("y", as_array("y", y))
    names = _find_class_names(dataset, Request()) or []
    if not classes or labels.dtype.kind == "U" or labels.min() < 0 or labels.max() >= len(names):
        return x, labels
    places = np.array(class_names.positions(names, classes))[labels]
    if (places < 0).any() and (len(names) != len(classes) or places.max() >= 0):
        lacking = names[labels[places.argmin()]]
        raise MuskoxError(f"The model has no class '{lacking}'. It has {some(list(classes))}.")
    return x, labels if (places < 0).any() else places


class ItemReader:
    """It is read once to learn its labels and sizes, and again for its pixels."""

    held_bytes = 0

    def __init__(self, name: str, dataset: Any, request: Request) -> None:
        self._name, self._dataset, self._request = name, dataset, request
        self.columns: dict[str, list[Any]] = {}
        self.window: Window | None = None
        shapes = []
        for item in self._items():
            shapes.append(self._measure(item.pop("file")))
            for role, value in item.items():
                if value is None:
                    raise MuskoxError(f"Item {len(shapes) - 1:,} of {name} has no {role}. Add one.")
                self.columns.setdefault(role, []).append(as_array(name, value).tolist())
        if not shapes:
            raise MuskoxError(f"{name} is empty.")
        self._count, self.is_uniform = len(shapes), len(set(shapes)) == 1
        height, width = np.median(shapes, axis=0)[1:]
        self.shape: Shape = (max(shapes)[0], int(height), int(width))
        starts = ([as_array("", i["file"]) for i in islice(self._items(n), 8)] for n in (0, 1))
        if not all(map(np.array_equal, *starts)):
            raise MuskoxError(f"{name} {_AT_RANDOM}")

    def __len__(self) -> int:
        return self._count

    def fit(self, view: View) -> Iterator[Array]:
        window, labels = self.window and (view.window or self.window), self.columns.get("label", [])
        with closing(self._items()) as items:  # which hands the random state back
            for item, label in zip_longest(items, labels):
                if item is None or as_array("", item["label"]).tolist() != label:
                    raise MuskoxError(f"{self._name} {_AT_RANDOM}")
                if isinstance(image := item["file"], Image.Image):
                    yield image_files.decode(image, *view._replace(window=window))
                else:
                    x = array_checks.channels_first(self._name, as_array("", image)[None])
                    own = None if x.dtype == np.uint8 else window
                    yield from image_sets.fit(x, view._replace(window=own))

    def _items(self, seed: int = 0) -> Generator[Item, None, None]:
        """The caller's random state is left as it was."""
        with rng.fork_all(seed):
            yield from _items(self._name, self._dataset, self._request)

    def _measure(self, image: Any) -> Shape:
        name = f"An image of {self._name}"
        if isinstance(image, Image.Image):
            if image_files.is_deep(image):
                self.window = windowing.widest([self.window, windowing.nominal(np.asarray(image))])
            return _channels(image), image.height, image.width
        x = array_checks.channels_first(name, as_array(name, image)[None])
        if window := image_sets.find_window(x, has_window=self._request.has_window):
            self.window = windowing.widest([self.window, window])
        elif x.dtype.kind not in "iu":
            array_checks.check_range(name, x)
        return x.shape[1], x.shape[2], x.shape[3]


def _channels(image: Image.Image) -> int:
    return 1 if image.mode in {"1", "L", "LA"} or image_files.is_deep(image) else 3


def _items(name: str, dataset: Any, request: Request) -> Iterator[Item]:
    is_loader = isinstance(dataset, torch_data.DataLoader)
    every = _unshuffle(dataset) if is_loader else dataset
    if not is_loader and isinstance(every, Sized) and not isinstance(every, IterableDataset):
        every = (dataset[row] for row in range(len(dataset)))
    for item in (_split_item(name, each, request) for each in every):
        is_batch = is_loader and dataset.batch_sampler is not None
        rows = zip(*item.values(), strict=True) if is_batch else [(*item.values(),)]
        yield from (dict(zip(item, row, strict=True)) for row in rows)


def _unshuffle(loader: Any) -> Any:
    """Each of its images once: no shuffle, no resampling, and the short last batch too."""
    if isinstance(loader.dataset, IterableDataset):
        return loader
    batches = loader.batch_sampler
    rows = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if rows is None:
        rows = [row for batch in batches for row in batch]
    elif isinstance(rows, torch_data.WeightedRandomSampler):
        rows = rows.weights.nonzero()[:, 0]
    elif isinstance(rows, torch_data.RandomSampler):
        rows = range(len(rows.data_source))
    size, order = None if batches is None else 1, sorted({int(row) for row in rows})
    return torch_data.DataLoader(loader.dataset, size, sampler=order, collate_fn=loader.collate_fn)


def _split_item(name: str, item: Any, request: Request) -> Item:
    if isinstance(item, Mapping):
        values, found = {str(k): v for k, v in item.items()}, _find_roles(name, (*item,), request)
        if not (images := [values[key] for key in found["file"] if not _is_plain(values[key])]):
            raise MuskoxError(
                f"No column of {name} is known to hold images. It has {some([*values], 12)}. Name "
                "one with data.columns=file=NAME."
            )
        return {role: values[keys[0]] for role, keys in found.items() if keys} | {"file": images[0]}
    if isinstance(item, tuple | list):
        return dict(zip(("file", "label"), item, strict=False))
    return {"file": item}


@lru_cache(16)
def _find_roles(name: str, keys: tuple[Any, ...], request: Request) -> dict[str, list[str]]:
    columns.check_named(headers := [*map(str, keys)], request, name)
    for role in ("label", "site"):
        if len(rivals := columns.find(role, headers, request)) > 1 and rivals[0] != "label":
            raise MuskoxError(f"{name} has {some(rivals)}. Name one with data.columns={role}=NAME.")
    return {r: columns.find(r, headers, request, 2) for r in ("file", "label", "site", "group")}


def _is_plain(value: object) -> bool:
    """A file's name or an id, which is no image."""
    return isinstance(value, str | int) or (isinstance(value, list) and isinstance(value[0], str))


def _find_class_names(dataset: Any, request: Request) -> list[str] | None:
    while isinstance(dataset, torch_data.DataLoader | torch_data.Subset):
        dataset = dataset.dataset
    if isinstance(dataset, torch_data.ConcatDataset):
        first, *others = (_find_class_names(each, request) for each in dataset.datasets)
        if any(each != first for each in others):
            raise MuskoxError(
                "The data sets in this ConcatDataset number their classes differently. Give them "
                "the same classes; or, to train, pass the ConcatDataset by itself."
            )
        return first
    names = getattr(dataset, "classes", None)
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        found = columns.find("label", features, request, 2)
        names = getattr(features[found[0]], "names", None) if found else None
    is_relabelled = getattr(dataset, "target_transform", None) is not None
    return [*map(str, names)] if isinstance(names, list | tuple) and not is_relabelled else None
