"""The images that a run's model is scored on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from muskox.data import duplicates, splits
from muskox.data.images import Images, Indices, Part, Pool
from muskox.errors import MuskoxError, printable, some, suggestion
from muskox.events import note, warn
from muskox.store.run_folder import RunFolder, Seen

_BITS, _MOST_BITS_APART = 256, 12  # which is a correlation of 0.99
_MOST_COPIES = 4
_NAMED_ALIKE = " That counts patients by their names. If these are others, set data.group=none."


@dataclass(frozen=True)
class HeldOut:
    images: Images
    name: str  # "test", "validation", or that of data which is not the run's own
    left_out: int = 0  # images that were dropped, as training used them
    sites: Sequence[str] = ()  # the names that go with `images.sites`

    def __len__(self) -> int:
        return len(self.images)

    def without(self, seen: Seen) -> "HeldOut":
        marks = torch.isin(self.images.hashes(), seen.hashes)
        if len(self) and len(seen.sketches):
            marks |= _mark_resaved(duplicates.sketch(self.images), seen.sketches)
        return self.leave_out(marks)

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


def _mark_resaved(own: Tensor, known: Tensor) -> Tensor:
    """An image that is like many is of a plain scene, as a fixed camera's are, and is no copy."""
    ours, theirs = (torch.from_numpy(np.unpackbits(s.numpy(), 1, _BITS)) for s in (own, known))
    matches = torch.zeros(len(ours), dtype=torch.long)
    for block in theirs.split(max(1, 2**24 // len(ours))):
        alike = (2.0 * ours - 1) @ (2.0 * block - 1).T
        matches += (alike >= _BITS - 2 * _MOST_BITS_APART).sum(1)
    return (matches > 0) & (matches <= _MOST_COPIES)


def _describe_seen(pool: Pool, rows: Indices) -> Seen:
    images, groups = pool.select(rows), pool.group_hashes(rows)
    seen = Seen(torch.cat([hashes := images.hashes(), groups[groups >= 0]]))
    if not (pool.files and len(rows)):
        return seen
    own = hashes[:, None].view(torch.uint8)  # so that pictures of one sketch still count apart
    return seen._replace(sketches=torch.cat([duplicates.sketch(images), own], 1))


def select_held_out(pool: Pool, division: splits.Division) -> tuple[dict[str, HeldOut], Seen]:
    """Each part, less the copies of an earlier one. And all that training uses."""
    trained = _describe_seen(pool, np.concatenate(division.shards))
    seen = trained.join(_describe_seen(pool, division.validation))
    parts = (
        _select(pool, division.validation, "validation").without(trained),
        _select(pool, division.test, "test").without(seen),
    )
    return {held.name: held for held in parts if held}, seen


def select_unseen(folder: RunFolder, source: str, pool: Pool, classes: list[str]) -> HeldOut:
    """Other data's test part, or all of it, less the images that training used."""
    if len(folder.seen().hashes):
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
    is_known = torch.isin(pool.group_hashes(rows), (seen := folder.seen()).hashes)
    if not len(unseen := held.leave_out(is_known).without(seen)):
        raise MuskoxError(
            "Training used every one of these images. Give images that it has not seen."
            f"{_NAMED_ALIKE * bool(is_known.any())}"
        )
    if unseen.left_out:
        alike = _NAMED_ALIKE * bool(is_known.any())
        warn(f"Left out {unseen.left_out:,} of {len(rows):,} images, which training used.{alike}")
    return unseen
