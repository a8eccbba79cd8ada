"""The images that a run's model is scored on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from muskox.data import splits
from muskox.data.images import Images, Indices, Part, Pool
from muskox.errors import MuskoxError, printable, some, suggestion
from muskox.events import note, warn
from muskox.store.run_folder import RunFolder


@dataclass(frozen=True)
class HeldOut:
    images: Images
    name: str  # "test", "validation", or that of data which is not the run's own
    left_out: int = 0  # images that were dropped, as training used them
    sites: Sequence[str] = ()  # the names that go with `images.sites`


def _select(pool: Pool, rows: Indices, name: str) -> HeldOut:
    sites = None if pool.sites is None else torch.from_numpy(pool.sites[rows])
    return HeldOut(replace(pool.select(rows), sites=sites), name, sites=pool.site_names)


def choose_part(parts: Mapping[str, HeldOut], name: str) -> HeldOut:
    if name not in parts:
        raise MuskoxError(
            f"evaluation.on is '{name}', but there are no such images. Raise data.{name}."
        )
    return parts[name]


def select_held_out(pool: Pool, division: splits.Division) -> dict[str, HeldOut]:
    parts = {"validation": division.validation, "test": division.test}
    return {name: _select(pool, rows, name) for name, rows in parts.items() if len(rows)}


def select_unseen(folder: RunFolder, source: str, pool: Pool, classes: list[str]) -> HeldOut:
    """Other data's test part, or all of it, less the images that training used."""
    if len(folder.seen()):
        note("This is not the data that the run was trained on. Its labels are matched by name.")
    parts = (np.flatnonzero(pool.parts == p) for p in (Part.TEST, Part.VALIDATION, Part.TRAIN))
    rows, matched = splits.shuffled(next(filter(len, parts))), pool.relabelled(classes)
    lacking = np.unique(pool.labels[rows[matched.labels[rows] < 0]])
    if unknown := [pool.classes[label] for label in lacking]:
        raise MuskoxError(
            f"The model has no class {some(unknown)}. {suggestion(unknown[0], classes)} Rename or "
            "remove those classes."
        )
    held = _select(matched, rows, printable(f"{Path(source).name} ({pool.fingerprint()[:6]})"))
    seen = mark_seen(folder, held.images)
    if seen.all():
        raise MuskoxError(
            "Training used every one of these images. Give images that it has not seen."
        )
    if seen.any():
        warn(f"Left out {int(seen.sum()):,} of {len(rows):,} images, which training used.")
    if known := int((torch.isin(pool.group_hashes(rows), folder.seen()) & ~seen).sum()):
        warn(
            f"{known:,} of these images are of patients or groups with the same names as some in "
            "training. If they are the same, the figures are too high: take those images out."
        )
    return replace(held, images=held.images.take(~seen), left_out=int(seen.sum()))


def mark_seen(folder: RunFolder, images: Images) -> torch.Tensor:
    """Marks the exact copies of the run's training and validation images, where it kept a list."""
    return torch.isin(images.hashes(), folder.seen())
