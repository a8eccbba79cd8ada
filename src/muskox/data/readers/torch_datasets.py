"""A torch Dataset or DataLoader, or a Hugging Face data set, read an image at a time."""

import sys
from collections.abc import Iterator, Mapping, Sized
from functools import lru_cache
from itertools import islice, zip_longest
from typing import Any

import numpy as np
from PIL import Image
from torch.utils import data as torch_data
from torch.utils.data import IterableDataset

from muskox import rng
from muskox.config.values import Window
from muskox.data.decoders import image_files, windowing
from muskox.data.readers import array_checks
from muskox.data.readers.array_checks import Array, as_array
from muskox.data.readers.image_sets import ImageSet, Shape, find_window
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
    """It is read once to learn its labels and sizes, and again for its pixels."""
    if isinstance(dataset, torch_data.ConcatDataset):  # each may number its classes in its own way
        yield from (part for each in dataset.datasets for part in read(name, each, request))
        return
    shapes, windows, found = [], [], dict[str, list[Any]]()
    with rng.fork_all(0):  # the caller's random state is left as it was
        for number, item in enumerate(read_items(name, dataset, request)):
            shape, window = _measure(f"An image of {name}", item.pop("file"), request)
            shapes.append(shape)
            windows.append(window)
            for role, value in item.items():
                if value is None:
                    raise MuskoxError(f"Item {number:,} of {name} has no {role}. Add one.")
                found.setdefault(role, []).append(as_array(name, value).tolist())
    if not shapes:
        raise MuskoxError(f"{name} is empty.")

    def read_again(seed: int = 0) -> Iterator[Any]:
        with rng.fork_all(seed):
            items = read_items(name, dataset, request)
            for item, label in zip_longest(items, found.get("label", [])):
                again = item and as_array("", item.get("label", 0)).tolist()
                if not item or label not in (None, again):
                    raise MuskoxError(f"{name} {_AT_RANDOM}")
                yield _as_chunk(name, item["file"])

    if not all(map(np.array_equal, *([*map(np.array, islice(read_again(n), 8))] for n in (0, 1)))):
        raise MuskoxError(f"{name} {_AT_RANDOM}")
    given = {r: array_checks.labels(f"{name}'s {r}", as_array(name, v)) for r, v in found.items()}
    names = find_class_names(dataset, request)
    yield ImageSet(name, read_again, shapes, windowing.widest(windows), given, names)


def _as_chunk(name: str, image: Any) -> Array | Image.Image:
    is_picture = isinstance(image, Image.Image)
    return image if is_picture else array_checks.channels_first(name, as_array(name, image)[None])


def _measure(name: str, image: Any, request: Request) -> tuple[Shape, Window | None]:
    if isinstance(x := _as_chunk(name, image), Image.Image):
        window = windowing.nominal(np.asarray(x)) if image_files.is_deep(x) else None
        return (count_channels(x), x.height, x.width), window
    found = find_window(x, has_window=request.has_window)
    if not found and x.dtype.kind not in "iu":  # one image may well be nearly black
        array_checks.check_range(name, x)
    return x.shape[1:], found


def count_channels(image: Image.Image) -> int:
    return 1 if image.mode in {"1", "L", "LA"} or image_files.is_deep(image) else 3


def read_items(name: str, dataset: Any, request: Request) -> Iterator[Item]:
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
            keys = some([*values], 12)
            raise MuskoxError(f"{name} has {keys}. Name its images with data.columns=file=NAME.")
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
    return {r: columns.find(r, headers, request, 3) for r in ("file", "label", "site", "group")}


def _is_plain(value: object) -> bool:
    """A file's name or an id, which is no image."""
    return isinstance(value, str | int) or (isinstance(value, list) and isinstance(value[0], str))


def find_class_names(dataset: Any, request: Request) -> list[str] | None:
    while isinstance(dataset, torch_data.DataLoader | torch_data.Subset):
        dataset = dataset.dataset
    if isinstance(dataset, torch_data.ConcatDataset):
        first, *others = (find_class_names(each, request) for each in dataset.datasets)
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
