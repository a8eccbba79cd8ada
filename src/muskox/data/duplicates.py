"""Finding near duplicates, which would leak from the training images into the test images."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from muskox import rng
from muskox.data.class_names import ONE_LABEL
from muskox.data.images import Images, Indices, Part, Pool, at_once
from muskox.errors import MuskoxError
from muskox.events import warn

# A correlation above 0.7 is nearly always the same photo, on the Pins faces. Plain scenes, such as
# digits or a fixed camera's, chain into one group at that level. So each threshold comes with the
# largest share of the class that a group may hold, and the first that fits is used.
_LEVELS = ((0.7, 0.1), (0.9, 0.25), (0.99, 0.5))
_SIDE = 24
_BLOCK = 1024
_NEIGHBOURS = 8


def find_groups(images: Images) -> Indices:
    """A number for each image of one class. Near duplicates share theirs."""
    count = len(images)
    first, second, alike = _nearest(images)
    for threshold, largest in _LEVELS:
        close = alike > threshold
        graph = coo_array((alike[close], (first[close], second[close])), shape=(count, count))
        numbers: Indices = connected_components(graph, directed=False)[1].astype(np.int64)
        if np.bincount(numbers).max() <= max(2, largest * count):
            return numbers
    return np.arange(count)


def drop_conflicts(pool: Pool) -> Pool:
    """Leaves out each picture whose pixels are in two classes."""
    rows = np.flatnonzero(pool.parts != Part.UNUSED)
    hashes = pool.select(rows).hashes().numpy()
    order = np.lexsort((pool.labels[rows], hashes))
    clashes = (np.diff(hashes[order]) == 0) & (np.diff(pool.labels[rows][order]) != 0)
    if not clashes.any():
        return pool
    assert pool.files is not None
    first, second = (pool.files[rows[order[clashes.argmax() + step]]] for step in (0, 1))
    dropped = rows[np.isin(hashes, hashes[order][1:][clashes])]
    fault = f"{first} and {second} are the same picture, in two classes. {ONE_LABEL}"
    if 2 * len(dropped) > len(rows):
        raise MuskoxError(f"{fault}, and most of these have several. Keep each in one class.")
    warn(f"{fault}, so all {len(dropped):,} such copies are left out.")
    parts = pool.parts.copy()
    parts[dropped] = Part.UNUSED
    return replace(pool, parts=parts)


def sketch(images: Images) -> Tensor:
    """256 bits for each image, few of which differ in a resaved copy. They give no picture back."""
    planes = torch.randn(_SIDE**2, 256, generator=rng.generator(0, "sketch"))
    return torch.from_numpy(np.packbits((_sign(images)[0] @ planes > 0).numpy(), 1))


def _nearest(images: Images) -> list[NDArray[Any]]:
    """Pairs of images, and their correlations."""
    signatures, brightness = _sign(images)
    # Comparing only images of similar brightness keeps the time linear in a very large class.
    order = brightness.argsort(stable=True)
    signatures = signatures[order]
    links = []
    for start in range(0, len(images), _BLOCK):
        scores = signatures[start : start + _BLOCK] @ signatures[start : start + 2 * _BLOCK].T
        alike, others = scores.triu_(1).topk(min(_NEIGHBOURS, scores.shape[1]))
        own = order[start : start + _BLOCK, None].expand_as(others)
        links.append((own.flatten(), order[others + start].flatten(), alike.flatten()))
    return [torch.cat(column).numpy() for column in zip(*links, strict=True)]


def _sign(images: Images) -> tuple[Tensor, Tensor]:
    """Unit vectors of fine detail, as coarse shading is alike in any two faces; and brightness."""
    details, levels = [], []
    for x, _ in images.batches(at_once(images.pixels.shape[1:], 64), torch.device("cpu")):
        grey = functional.adaptive_avg_pool2d(x.mean(1, keepdim=True), _SIDE).double()
        blurred = functional.avg_pool2d(grey, 5, stride=1, padding=2, count_include_pad=False)
        details.append(functional.normalize((grey - blurred).flatten(1), eps=1e-4).float())
        levels.append(grey.mean((1, 2, 3)))
    return torch.cat(details), torch.cat(levels)
