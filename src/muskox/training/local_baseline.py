"""`evaluation.alone`: each site trains by itself, to show what joining gave it."""

import copy
import dataclasses
from dataclasses import dataclass

import torch

from muskox import events
from muskox.config.recipes import Recipe
from muskox.config.settings import (
    HostileSettings,
    PrivacySettings,
    ServerSettings,
    Settings,
    replace,
)
from muskox.config.values import Window, pick
from muskox.data.decoders import windowing
from muskox.data.images import Images
from muskox.data.pool import Survey
from muskox.documents import digest
from muskox.evaluation.runs.held_out import HeldOut, Seen
from muskox.methods import schedules
from muskox.models import factory
from muskox.state import MAY_MIRROR
from muskox.store.evaluations import Evaluation, OnItsOwn, SiteRow
from muskox.store.records import DataRecord
from muskox.training.run import TrainingRun
from muskox.training.setup.run_data import ClientCounts, DataLayout, RunData


@dataclass(frozen=True)
class _OneClient:
    ready: RunData
    window: Window | None

    def survey(self) -> Survey:
        channels, height, width = self.ready.shards[0].pixels.shape[1:]
        return Survey(channels, (height, width), uniform=True, window=self.window)

    def provide(self, layout: DataLayout) -> RunData:
        return self.ready


def add_baselines(run: TrainingRun, evaluation: Evaluation | None) -> list[SiteRow]:
    """The evaluation's rows, each with its site's own model beside it if that was asked for."""
    rows = evaluation.by_site if evaluation else []
    if not run.settings.evaluation.alone:
        return rows
    return [row.changed(alone=_train_alone(run, row)) if row.images else row for row in rows]


def _train_alone(run: TrainingRun, row: SiteRow) -> OnItsOwn:
    held = run.run_data.scored(run.settings.evaluation.on)
    client = held.sites.index(row.site)
    assert held.images.sites is not None
    # In the same order, so that the same images are attacked.
    test = dataclasses.replace(
        held, images=dataclasses.replace(held.images.take(held.images.sites == client), sites=None)
    )
    folder = run.folder.alone(client)
    window = windowing.from_setting(run.settings.data.window)
    events.note(f"Training {row.site} alone, to compare.")
    with folder.locked():
        provider = _OneClient(_supply(run, run.run_data.shards[client], test), window)
        own = dataclasses.replace(run.own, model=copy.deepcopy(run.own.model), same_code=True)
        alone = TrainingRun(folder, Recipe(_settings(run, client, row), {}), provider, own)
        with events.shown(False):
            alone.begin()
        alone.train()
        alone.save_model()
        found = alone.finish(*alone.score()).evaluation
    assert found is not None
    assert found.clean_figures is not None
    return OnItsOwn(clean=found.clean, balanced=found.clean_figures.balanced, robust=found.robust)


def _supply(run: TrainingRun, train: Images, test: HeldOut) -> RunData:
    """With the classes that the site has. It would not know of the others."""
    held = torch.cat([train.labels, test.images.labels]).unique()
    if len(held) < 2 or factory.is_own(run.settings.model.name):
        held = torch.arange(len(run.run_data.classes))
    train, images = (
        dataclasses.replace(each, labels=torch.searchsorted(held, each.labels))
        for each in (train, test.images)
    )
    record = DataRecord(
        fingerprint=digest([train.hashes().tolist(), train.labels.tolist()]),
        images=len(train) + len(images),
        train=len(train),
        validation=0,
        test=len(images),
        class_counts=[train.labels.bincount(minlength=len(held)).tolist()],
    )
    return RunData(
        classes=[run.run_data.classes[label] for label in held.tolist()],
        count=ClientCounts(1, len(train), 1),
        record=record,
        shards=[train],
        seen=Seen(train.hashes()),
        held_out={run.settings.evaluation.on: dataclasses.replace(test, images=images)},
    )


def _settings(run: TrainingRun, client: int, row: SiteRow) -> Settings:
    """The run's own, less how clients take turns, are combined and are kept apart."""
    whole, share = run.record.scored_settings, run.state.eps_share
    attack = replace(
        whole.attack, eps=whole.attack.eps * share, step=whole.attack.step * share, lower=False
    )
    # It has no validation images, so it takes the federation's word on eps and on mirroring.
    flip = pick(whole.training.flip, bool(run.state.pooled.get(MAY_MIRROR, False)))
    in_a_round = whole.training.fraction * run.run_data.count.training_images
    fraction = min(1, in_a_round / len(run.run_data.shards[client]))
    if run.record.site and whole.training.fraction < 1:  # which knows only its own images
        fraction = min(1, fraction * whole.clients)
    schedule = replace(whole.schedule, sampled="all")
    everyone = replace(whole, schedule=schedule)
    is_hit = not run.record.site and schedules.plan(everyone, 1)[client].corrupted
    kind = whole.corruption.kind if is_hit and not whole.corruption.redraw else "none"
    scoring = replace(
        whole.evaluation, every=0, last=1, alone=False, samples=row.samples or 1, surrogate="none"
    )
    if not row.samples:
        scoring = replace(scoring, suite="none", attacks=[], options={})
    return replace(
        whole,
        clients=1,
        workers=1,
        model=replace(whole.model, adviser="none"),
        training=replace(whole.training, flip=flip, fraction=fraction),
        attack=attack,
        data=replace(whole.data, split="iid"),
        server=ServerSettings(momentum=whole.server.momentum, average=whole.server.average),
        schedule=replace(schedule, n_a=0 if schedule.n_a == 0 else "all"),
        corruption=replace(whole.corruption, kind=kind, clients=1),
        hostile=HostileSettings(),
        privacy=PrivacySettings(),
        evaluation=scoring,
        report=replace(whole.report, images=False, tensorboard=False),
    )
