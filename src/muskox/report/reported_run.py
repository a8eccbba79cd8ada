"""What a report knows about one run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from muskox.config import keys
from muskox.config.resolved import Resolved
from muskox.config.values import show_radius
from muskox.files import last_part
from muskox.report import headline
from muskox.store.evaluations import Evaluation, SiteRow
from muskox.store.records import ExamplesMark, RoundRecord, RunRecord, Summary
from muskox.store.trade_curves import TradeCurves
from muskox.store.unknown import UnknownRecord

_RADII = {"attack.eps", "attack.step", "evaluation.eps"}
_OUTSIDE_KEYS = ("data.", "evaluation.", "image_size", "model.mean", "model.std", "model.enlarge")


@dataclass(frozen=True, kw_only=True)
class Examples:
    clean: NDArray[np.float32]  # [N,C,H,W] in [0, 1]
    attacked: NDArray[np.float32]
    labels: list[int]
    before: list[int]
    after: list[int]
    threat: ExamplesMark

    @cached_property
    def gain(self) -> float:
        """One for all the perturbations, under which the largest just reaches black or white."""
        return 0.5 / (float(np.abs(self.attacked - self.clean).max()) or 0.5)


@dataclass(frozen=True, kw_only=True)
class ReportedRun:
    name: str
    record: RunRecord
    metrics: list[RoundRecord]
    summary: Summary | None
    evaluations: list[Evaluation]  # of the scored model, and none from before more rounds
    examples: Examples | None
    trade: TradeCurves | None = None
    unknown: UnknownRecord | None = None

    @property
    def settings(self) -> Resolved:
        return self.record.settings

    @cached_property
    def headline(self) -> Evaluation | None:
        own = self.summary.evaluation if self.summary else None
        return headline.choose(own, self.evaluations, self.record.scored_settings)

    @property
    def other_evaluations(self) -> list[Evaluation]:
        listed = [self.headline]
        for each in [self.summary.evaluation if self.summary else None, *self.evaluations]:
            if each not in listed:
                listed.append(each)
        return [each for each in listed[1:] if each]

    @property
    def finished(self) -> bool:
        return self.summary is not None and self.summary.rounds == self.settings.rounds

    @property
    def clients(self) -> list[str]:
        data = self.record.data
        count = len(data.class_counts)
        named = self.settings.data.split == "folders" and len(data.sites) == count
        if named or self.record.federation:
            return list(data.sites)
        return [f"Client {index}" for index in range(count)]

    @property
    def data(self) -> str:
        is_coordinators = self.record.holdings is not None
        return "a federation" if is_coordinators else last_part(self.settings.data.source)

    @property
    def by_site(self) -> list[tuple[SiteRow, int, int]]:
        """Each site's score, with its training images and the rounds that it took part in."""
        held = {site: each.train for site, each in (self.record.holdings or {}).items()}
        held |= dict(zip(self.clients, map(sum, self.record.data.class_counts), strict=False))
        names = self.clients
        turns = Counter(names[each.client] for line in self.metrics for each in line.clients)
        if self.record.site:
            turns[self.record.site] = len(self.metrics)
        rows = self.summary.by_site if self.summary else []
        return [(row, held.get(row.site, 0), turns[row.site]) for row in rows]

    def list_settings(self) -> Iterator[tuple[str, object]]:
        """As people type them. The page gets shared, so it names no folder of the machine."""
        for key, value in keys.table(self.settings).items():
            if key in keys.PATHS:
                value = last_part(value)
            elif key in _RADII and isinstance(value, float):
                value = show_radius(value)
            if not self.record.outside or key.startswith(_OUTSIDE_KEYS):
                yield key, value
