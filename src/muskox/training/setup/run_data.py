"""A run's data. A simulation, a coordinator and a site each have a provider of it."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch

from muskox.config.settings import Settings
from muskox.config.values import AUTO
from muskox.data import class_names, partitions, splits
from muskox.data.images import Images
from muskox.data.pool import Indices, Pool, Source, Survey, View
from muskox.errors import MuskoxError
from muskox.evaluation.runs.held_out import HeldOut, Seen, choose_part, select_held_out
from muskox.evaluation.runs.surrogates import TrainOther
from muskox.store.records import DataRecord, FederationRecord, Item, Split


@dataclass(frozen=True)
class DataLayout:
    """How the images are to be read and divided."""

    settings: Settings  # all but those that depend on the number of images, or on the machine
    kept_classes: list[str]  # those of the run that it starts from

    def __post_init__(self) -> None:
        if AUTO in (self.settings.data.channels, self.settings.image_size, self.settings.clients):
            raise MuskoxError("The settings do not say how to read and divide the images.")

    @property
    def clients(self) -> int:
        return int(self.settings.clients)

    def load(self, source: Source) -> Pool:
        return source.load(View.from_settings(self.settings))

    def classes(self, found: list[str]) -> list[str]:
        """Fine-tuning keeps the classes that the new data lacks, unless it is another task."""
        kept = self.kept_classes
        places = class_names.positions(found, kept)
        if len(set(places) - {-1}) in (0, len(kept)) or self.settings.data.classes:
            return found
        return kept + [name for name, place in zip(found, places, strict=True) if place < 0]


@dataclass(frozen=True)
class ClientCounts:
    clients: int
    training_images: int
    here: int  # how many of the clients may train on this machine


@dataclass(frozen=True, kw_only=True)
class RunData:
    classes: list[str]
    count: ClientCounts
    record: DataRecord
    federation: FederationRecord | None = None
    shards: list[Images] = field(default_factory=list)
    held_out: dict[str, HeldOut] = field(default_factory=dict)  # by `evaluation.on`
    train_other: TrainOther | None = None
    split: Split | None = None
    seen: Seen | None = None

    @classmethod
    def from_pool(
        cls, pool: Pool, division: splits.Division, classes: list[str] | None = None
    ) -> "RunData":
        """`classes` are the model's, where it has more than the pool."""
        fingerprint, pool = pool.fingerprint(), pool.relabelled(classes or pool.classes)
        train, clients = sum(map(len, division.shards)), len(division.shards)
        held_out, seen = select_held_out(pool, division)
        record = DataRecord(
            fingerprint=fingerprint,
            images=len(pool.labels),
            train=train,
            validation=len(division.validation),
            test=len(division.test),
            skipped=pool.skipped,
            sites=pool.site_names,
            groups=pool.group_count,
            class_counts=[
                np.bincount(pool.labels[rows], minlength=len(pool.classes)).tolist()
                for rows in division.shards
            ],
        )
        return cls(
            classes=pool.classes,
            count=ClientCounts(clients, train, clients),
            record=record,
            shards=[pool.select(rows) for rows in division.shards],
            held_out=held_out,
            split=_split(pool, division),
            seen=seen,
        )

    def without(self, seen: Seen) -> "RunData":
        """A site's images may come and go, so it may have trained on one that it now holds out."""
        if not (len(seen.hashes) and "test" in self.held_out):
            return self
        parts = self.held_out | {"test": self.held_out["test"].without(seen)}
        return replace(self, held_out={name: held for name, held in parts.items() if held})

    def with_owners(self) -> "RunData":
        """Held-out images that are no site's own are dealt out, in each client's mix of classes."""
        names = self.record.sites or [f"Client {index}" for index in range(len(self.shards))]
        held = {}
        for part, each in self.held_out.items():
            labels, given = each.images.labels.numpy(), each.images.sites
            sites = np.full(len(labels), -1) if given is None else given.numpy().copy()
            sites[sites < 0] = partitions.assign_owners(labels[sites < 0], self.record.class_counts)
            images = replace(each.images, sites=torch.from_numpy(sites * (len(names) > 1)))
            held[part] = replace(each, images=images, sites=names)
        return replace(self, held_out=held)

    @property
    def watched(self) -> HeldOut | None:
        """The images of the learning curves."""
        return self.held_out.get("validation") or self.held_out.get("test")

    def deal_validation(self) -> list[Images]:
        """Only sums over all the clients are used, so it does not matter who gets which."""
        held, count = self.held_out.get("validation"), len(self.shards)
        return [held.images.take(slice(n, None, count)) for n in range(count)] if held else []

    def scored(self, part: str) -> HeldOut:
        return choose_part(self.held_out, part)

    def on(self, device: torch.device) -> list[Images]:
        """Pixels stay on the GPU where they take under a quarter of its free memory."""
        if not self.shards:
            return []
        pixels = self.shards[0].pixels
        if device.type == "cuda" and 4 * pixels.nbytes < torch.cuda.mem_get_info(device)[0]:
            pixels = pixels.to(device)
        return [
            replace(s, pixels=pixels, rows=s.rows.to(pixels.device), labels=s.labels.to(device))
            for s in self.shards
        ]


class DataProvider(Protocol):
    def survey(self) -> Survey: ...

    def provide(self, layout: DataLayout) -> RunData: ...


@dataclass(frozen=True)
class SimulatedData:
    """One source, divided among the clients."""

    source: Source
    train_other: TrainOther | None = None

    def survey(self) -> Survey:
        return self.source.survey()

    def provide(self, layout: DataLayout) -> RunData:
        pool, settings = layout.load(self.source), layout.settings
        division = splits.divide(pool, settings, layout.clients)
        run_data = RunData.from_pool(pool, division, layout.classes(pool.classes))
        if settings.data.labelled:
            run_data.scored(settings.evaluation.on)  # refused now, and not after hours of training
        return replace(run_data, train_other=self.train_other)


def _split(pool: Pool, division: splits.Division) -> Split:
    def items(rows: Indices) -> list[Item]:
        return [pool.files[row] if pool.files else row for row in np.sort(rows).tolist()]

    names = pool.site_names or [*map(str, range(len(division.shards)))]
    return Split.model_construct(
        clients={name: items(rows) for name, rows in zip(names, division.shards, strict=True)},
        validation=items(division.validation),
        test=items(division.test),
    )
