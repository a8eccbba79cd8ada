"""A site's images: divided as a simulation would divide them, and labelled by the agreed list."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from muskox import events
from muskox.config.settings import Settings
from muskox.config.values import AUTO, CROP_SIDE
from muskox.data import class_names, splits
from muskox.data.pool import Part, Pool, Survey, View
from muskox.data.request import TOGETHER, Request
from muskox.data.sources import open_source
from muskox.data.splits import Division
from muskox.documents import Document, digest
from muskox.errors import MuskoxError, counted, some, suggestion
from muskox.events import note, warn
from muskox.federation.protocol import messages
from muskox.federation.protocol.run_config import RefusedSettingsError
from muskox.federation.site.site_folder import SiteFolder
from muskox.models.networks import embedder
from muskox.privacy.secure_aggregation import primitives
from muskox.store import tensor_files
from muskox.store.records import FederationRecord
from muskox.training.setup import private
from muskox.training.setup.run_data import DataLayout, RunData

_LEAST_ROOM = 16  # classes. A site tells how many it has only to the next power of two


class SiteImages:
    def __init__(self, source: str, own: Settings, state: SiteFolder) -> None:
        self._listed, self._state = class_names.strip_aliases(own.data.classes), state
        self._request = replace(Request.from_settings(own), split=TOGETHER)
        self.name, self.source = source, open_source(source, self._request)
        self._read: tuple[object, Pool, Division] | None = None

    def survey(self, theirs: Settings) -> messages.SurveyReply:
        """It tells of its window and classes only where the coordinator leaves them open."""
        found, data = self.source.survey(), theirs.data
        found.refuse_doubt(data.window)
        if theirs.privacy.adds_noise:
            private.refuse_measured_window(theirs, found)
        is_open = data.labelled and not data.classes
        count = max(1, len(self.code_classes())) if is_open else 0
        return messages.SurveyReply(
            channels=3 if found.channels == 3 else 1,
            size=found.size,
            uniform=found.uniform,
            window=found.window if data.window == AUTO else None,
            has_mixed_shapes=found.has_mixed_shapes,
            identity=self._state.identity,
            room=count and max(_LEAST_ROOM, 2 ** (count - 1).bit_length()),
        )

    def code_classes(self) -> dict[str, tuple[str, str]]:
        """By its outline, each name and the code that the others know it by, if they lack it."""
        self._check_classes(names := self._listed or self.source.labels())
        return {class_names.outline(n): (n, "" if self._listed else self._code(n)) for n in names}

    def _code(self, name: str) -> str:
        secret = bytes.fromhex(self._state.secret)
        key = primitives.derive_key(secret, "class", class_names.fold_case(name))
        return messages.UNNAMED + key[:3].hex()

    def name_classes(self, classes: list[str]) -> list[str]:
        """With this site's own names in place of its codes."""
        own = {self._code(name): name for name in self.source.labels()}
        return [own.get(name, name) for name in classes]

    def check_common(self, common: list[str], *, is_masked: bool) -> None:
        """`common` are the names that two sites have."""
        names, known = self.source.labels(), set(map(class_names.outline, common))
        lone = [name for name in names if class_names.outline(name) not in known]
        remedy = "list this site's classes with --set data.classes=NAME,NAME"
        if lone == names and not self._listed:
            raise RefusedSettingsError(
                f"No other site has any of the classes here ({some(lone)}), so they were not sent. "
                f"If they are not classes, see `muskox data`. If they are, {remedy}, or have the "
                "coordinator do so."
            )
        if lone and is_masked and not self._listed:
            others = [name for name in common if class_names.positions([name], names)[0] < 0]
            for pair in class_names.find_look_alikes([Counter(names), Counter(others)]):
                if own := set(pair).intersection(lone):
                    raise RefusedSettingsError(
                        f"The classes '{pair[0]}' and '{pair[1]}' look alike, by name or place, "
                        f"and only this site has '{min(own)}'. Rename it or, if they differ, "
                        f"{remedy}."
                    )
            coded = some([f"{name} as {self._code(name)}" for name in lone])
            note(
                f"No other site has some classes, so their names stay here, and the others know "
                f"{coded}. To share names, {remedy} before a run."
            )

    def divide(self, settings: Settings, classes: list[str] | None) -> tuple[Pool, Division]:
        """Where `classes` are agreed, it labels by them, and leaves the other images out."""
        pool, division = self.load(settings)
        if classes:
            pool = pool.relabelled(classes)
            parts = *division.shards, division.validation, division.test
            train, validation, test = (rows[pool.labels[rows] >= 0] for rows in parts)
            division = Division([train], validation, test)
        return pool, division

    def describe(self, settings: Settings, classes: list[str] | None) -> messages.DescribeReply:
        """Under masking or differential privacy, it does not say which classes it holds."""
        pool, division = self.divide(settings, classes)
        if classes and not len(division.shards[0]):
            raise MuskoxError(f"This site has none of the run's classes: {some(classes)}.")
        held = [pool.classes[label] for label in np.unique(pool.labels) if label >= 0]
        if settings.privacy.masks and settings.data.labelled:
            held = [] if classes else self._listed
        elif settings.privacy.adds_noise and settings.data.classes:
            held = pool.classes
        return messages.DescribeReply(
            classes=held,
            train=len(division.shards[0]),
            validation=len(division.validation),
            test=len(division.test),
        )

    def compare_with(
        self, path: Path, settings: Settings, classes: list[str], *, is_agreed: bool
    ) -> None:
        """Names what has changed since `path` was written. The owner has `agreed` to any change."""
        pool, _ = self.divide(settings, classes)
        now = torch.from_numpy(np.stack([pool.hashes, pool.labels], 1)[pool.labels >= 0])
        then = tensor_files.read(path, Document)[0]["images"] if path.exists() else now
        pairs, known = {*map(tuple, then.tolist())}, torch.isin(now[:, 0], then[:, 0])
        moved = [classes[row[1]] for row in now[known].tolist() if tuple(row) not in pairs]
        new, gone = int((~known).sum()), int((~torch.isin(then[:, 0], now[:, 0])).sum())
        facts = {"new": new, "gone": gone, f"moved to {some(sorted(set(moved)))}": len(moved)}
        if said := [f"{counted(count, 'image')} {fact}" for fact, count in facts.items() if count]:
            text = f"{self.name} has changed since this site last took part: {', '.join(said)}."
            if (moved or 2 * gone > len(then)) and not is_agreed:
                raise MuskoxError(f"{text} If that is meant, run join again with --new-run.")
            warn(text)
        if said or not path.exists():
            tensor_files.write(path, {"images": now}, Document(), private=True)

    def load(self, settings: Settings) -> tuple[Pool, Division]:
        """It decodes the images again only where the settings read them differently."""
        data = settings.data.model_dump(exclude={"source", "split"})
        how = (settings.image_size, data, settings.seed, settings.privacy.adds_noise)
        if self._read is None or self._read[0] != how:
            request = replace(Request.from_settings(settings), split=TOGETHER)
            if request != self._request:
                with events.shown(False):  # it has been said how the folder is read
                    self._request, self.source = request, open_source(self.name, request)
            pool = self.source.load(View.from_settings(settings))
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
    run: str
    classes: list[str]

    def survey(self) -> Survey:
        return self.images.source.survey()

    def provide(self, layout: DataLayout) -> RunData:
        is_for_faces = layout.settings.model.name == embedder.NAME
        if is_for_faces and set(self.survey().size) != {CROP_SIDE}:
            raise MuskoxError(
                "This run trains a face model, and this site's images are not aligned crops. Make "
                "those with: muskox faces prepare PHOTOS --out crops"
            )
        classes, own = self.classes, self.images.load(layout.settings)[0].classes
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
        fingerprint = digest([self.run, self.site])
        return replace(
            run_data,
            count=replace(run_data.count, clients=layout.clients),
            record=run_data.record.changed(fingerprint=fingerprint, sites=[self.site]),
            federation=FederationRecord(run=self.run, site=self.site),
        )
