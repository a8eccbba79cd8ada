"""A site's images: divided as a simulation would divide them, and labelled by the agreed list."""

from dataclasses import dataclass, replace

import numpy as np

from muskox import events
from muskox.config.settings import Settings
from muskox.data import class_names, splits
from muskox.data.decoders import windowing
from muskox.data.images import Part, Pool, Survey
from muskox.data.request import TOGETHER, Request
from muskox.data.sources import open_source
from muskox.data.splits import Division
from muskox.documents import digest
from muskox.errors import MuskoxError, some, suggestion
from muskox.events import warn
from muskox.federation.protocol import messages
from muskox.privacy.secure_aggregation import set_intersection
from muskox.store.records import FederationRecord
from muskox.training.setup.run_data import DataLayout, RunData


class SiteImages:
    def __init__(self, source: str, own: Settings) -> None:
        self._own_classes = own.data.classes
        self._request = replace(Request.from_settings(own), split=TOGETHER)
        self.name, self.source = source, open_source(source, self._request)
        self._read: tuple[object, Pool, Division] | None = None

    def survey(self, secret: str, salt: str, *, is_settled: bool) -> messages.SurveyReply:
        """The classes are `settled` where the coordinator lists them, or there are none."""
        found, own = self.source.survey(), self._own_classes
        names = [] if is_settled else class_names.strip_aliases(own) or self.source.labels()
        self._check_classes(names)
        return messages.SurveyReply(
            channels=3 if found.channels == 3 else 1,
            size=found.size,
            uniform=found.uniform,
            window=found.window,
            blinded=set_intersection.blind(secret, salt, names),
            names_its_classes=is_settled or bool(own),
        )

    def divide(self, settings: Settings, classes: list[str] | None) -> tuple[Pool, Division]:
        """Where `classes` are agreed, it labels by them, and leaves the other images out."""
        pool, division = self.load(settings)
        if classes:
            pool, parts = (
                pool.relabelled(classes),
                (*division.shards, division.validation, division.test),
            )
            train, validation, test = (rows[pool.labels[rows] >= 0] for rows in parts)
            division = Division([train], validation, test)
        return pool, division

    def describe(self, settings: Settings, classes: list[str] | None) -> messages.DescribeReply:
        """Under differential privacy, it does not say which of the listed classes it holds."""
        pool, division = self.divide(settings, classes)
        if classes and not len(division.shards[0]):
            raise MuskoxError(f"This site has none of the run's classes: {some(classes)}.")
        held = [pool.classes[label] for label in np.unique(pool.labels) if label >= 0]
        return messages.DescribeReply(
            classes=pool.classes if settings.privacy.adds_noise and settings.data.classes else held,
            train=len(division.shards[0]),
            validation=len(division.validation),
            test=len(division.test),
        )

    def load(self, settings: Settings) -> tuple[Pool, Division]:
        """It decodes the images again only where the settings read them differently."""
        channels, size = settings.data.channels, settings.image_size
        if channels == "auto" or size == "auto":
            raise MuskoxError("The coordinator's settings do not say how to read the images.")
        data = settings.data.model_dump(exclude={"source", "split"})
        how = (size, data, settings.seed, settings.privacy.adds_noise)
        if self._read is None or self._read[0] != how:
            request = replace(Request.from_settings(settings), split=TOGETHER)
            if request != self._request:
                with events.shown(False):  # it has been said how the folder is read
                    self._request, self.source = request, open_source(self.name, request)
            window = windowing.from_setting(settings.data.window)
            pool = self.source.load(channels, (size[0], size[1]), window, settings.data.frame)
            if not (pool.parts == Part.TRAIN).any():
                raise MuskoxError(f"{self.name} has no training part. Add a train folder.")
            self._check_classes(pool.classes)
            self._read = (how, pool, splits.hold_out(pool, settings))
        return self._read[1:]

    def _check_classes(self, names: list[str]) -> None:
        most, longest = messages.MOST_CLASSES, messages.LONGEST_CLASS
        if len(names) > most or max(map(len, names), default=0) > longest:
            raise MuskoxError(
                f"{self.name} is past the limit of {most:,} classes, with names of at most "
                f"{longest} characters."
            )


@dataclass(frozen=True)
class SiteDataProvider:
    """A site's `DataProvider`, for one run."""

    images: SiteImages
    site: str
    request: messages.Prepare

    def survey(self) -> Survey:
        return self.images.source.survey()

    def provide(self, layout: DataLayout) -> RunData:
        classes, own = self.request.classes, self.images.load(layout.settings)[0].classes
        pool, division = self.images.divide(layout.settings, classes)
        places = zip(own, class_names.positions(own, classes), strict=True)
        if unknown := sorted(name for name, place in places if place < 0):
            lacks = (
                f"The classes were agreed before round 1, without {some(unknown)}. "
                f"{suggestion(unknown[0], classes)}"
            )
            if not len(division.shards[0]):
                raise MuskoxError(f"{lacks} That leaves this site nothing to train on.")
            warn(f"{lacks} Their {int((pool.labels < 0).sum()):,} images are left out.")
        run_data = RunData.from_pool(pool, division)
        # Not the images' own, so that nothing takes this folder for a run that it can resume.
        fingerprint = digest([self.request.run, self.site])
        return replace(
            run_data,
            count=replace(run_data.count, clients=layout.clients),
            record=run_data.record.changed(fingerprint=fingerprint, sites=[self.site]),
            federation=FederationRecord(run=self.request.run, site=self.site),
        )
