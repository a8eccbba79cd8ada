"""The images that a run's model is scored on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from muskox.data import splits
from muskox.data.images import Images, Indices, Part, Pool
from muskox.errors import MuskoxError, printable, some, suggestion
from muskox.events import note, warn
from muskox.store.run_folder import RunFolder

_NAMED_ALIKE = " That counts patients by their names. If these are others, set data.group=none."


@dataclass(frozen=True)
class HeldOut:
    images: Images
    name: str  # "test", "validation", or that of data which is not the run's own
    left_out: int = 0  # images that were dropped, as training used them
    sites: Sequence[str] = ()  # the names that go with `images.sites`

    def __len__(self) -> int:
        return len(self.images)

    def without(self, hashes: Tensor) -> "HeldOut":
        return self.leave_out(torch.isin(self.images.hashes(), hashes))

    def leave_out(self, marks: Tensor) -> "HeldOut":
        left_out = self.left_out + int(marks.sum())
        return replace(self, images=self.images.take(~marks), left_out=left_out)


def _select(pool: Pool, rows: Indices, name: str) -> HeldOut:
    return HeldOut(pool.select(rows), name, sites=pool.site_names)


def choose_part(parts: Mapping[str, HeldOut], name: str) -> HeldOut:
    if name not in parts:
        raise MuskoxError(
            f"evaluation.on is '{name}', but there are no such images, apart from any copies of "
            f"training images. Raise data.{name}, or add images."
        )
    return parts[name]


def select_held_out(pool: Pool, division: splits.Division) -> tuple[dict[str, HeldOut], Tensor]:
    """Each part, less the copies of an earlier one. And hashes of all that training uses."""
    parts, train = {}, np.concatenate(division.shards)
    seen = pool.select(train).hashes()
    if len(held := _select(pool, division.validation, "validation").without(seen)):
        parts["validation"] = held
    seen = torch.cat([seen, pool.select(division.validation).hashes()])
    if len(held := _select(pool, division.test, "test").without(seen)):
        parts["test"] = held
    groups = pool.group_hashes(np.concatenate([train, division.validation]))
    return parts, torch.cat([seen, groups[groups >= 0]])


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
    is_known = torch.isin(pool.group_hashes(rows), seen := folder.seen())
    if not len(unseen := held.leave_out(is_known).without(seen)):
        raise MuskoxError(
            "Training used every one of these images. Give images that it has not seen."
            f"{_NAMED_ALIKE * bool(is_known.any())}"
        )
    if unseen.left_out:
        alike = _NAMED_ALIKE * bool(is_known.any())
        warn(f"Left out {unseen.left_out:,} of {len(rows):,} images, which training used.{alike}")
    return unseen
