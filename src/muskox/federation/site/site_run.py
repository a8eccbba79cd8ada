"""A site's part in one run: a `TrainingRun` whose rounds the coordinator orders."""

import time
from contextlib import ExitStack
from dataclasses import replace

import torch

from muskox.core import ClientResult, State, Tensors, Update
from muskox.documents import digest
from muskox.events import Advance, bar, note, warn
from muskox.federation.protocol import messages
from muskox.federation.site import paid_update
from muskox.federation.site.order_checks import OrderChecks
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation.masker import Masker
from muskox.report import phrases
from muskox.store.evaluations import Evaluation
from muskox.store.records import Point, RoundRecord
from muskox.training import local_baseline, loop
from muskox.training.codecs import sums
from muskox.training.codecs.fixed_point import Codec
from muskox.training.run import TrainingRun

Training = messages.Train | messages.TrainMasked


class SiteRun:
    def __init__(self, run: TrainingRun, stack: ExitStack, masker: Masker | None) -> None:
        """What it starts is left on `stack`."""
        self._run, self.folder, self.masker = run, run.folder, masker
        run.begin()
        self.checks = OrderChecks(run.settings, run.state.weights)
        self._clients = stack.enter_context(run.local_clients())
        self._plot = stack.enter_context(run.tensorboard_writer())
        self._progress = stack.enter_context(ExitStack())
        self._advance: Advance | None = None
        self._kept, self._trained = self.folder.kept(), 0
        self._logged = max((line.round for line in self.folder.metrics()), default=0)
        self._line: RoundRecord | None = None  # it waits for its point of the curves
        self._point: Point | None = None
        self._paid = self.folder.path / "paid-update.safetensors"

    def train(self, order: Training, weights: Tensors, shared: Tensors, model: str) -> Packet:
        """`model` is a hash of what it was sent."""
        run, task, privacy = self._run, order.task, self._run.settings.privacy
        if self.masker:
            self.masker.check_ready(task.round)
        if not (privacy.adds_noise or self._trained):
            run.accounts.note_unprotected()
        update = self._update(order, weights, shared, model)
        spent = run.accounts.spent(privacy.delta) if privacy.adds_noise else None
        header = messages.Trained(
            round=task.round, examples=update.examples, epsilon=spent
        ).encode()
        if not isinstance(order, messages.TrainMasked):
            return Packet(
                header, messages.pack(weights=update.weights, stats=update.stats, sums=update.sums)
            )
        assert self.masker is not None
        stats = {name: update.stats.get(name, torch.zeros(())) for name in order.stats}
        with run.job.seeded("encode", task.round - 1, task.client):
            term = sums.encode(run.job, replace(update, stats=stats))
        words = Codec(run.job, weights, order.planned_shares).encode(term)
        # Another scale for each site would weigh one of them far above the rest of the sum.
        alike = digest([model, order.planned_shares, order.stats])
        self.masker.mask(task.round, order.boxes, alike, words)
        return Packet(header, messages.pack(masked={"narrow": words[0], "wide": words[1]}))

    def stage(self, order: messages.AnyOrder) -> messages.Header:
        """Of a masked round, other than the training."""
        assert self.masker is not None
        match order:
            case messages.Advertise():
                return self.masker.advertise(order.round)
            case messages.Distribute():
                return messages.ForEachPeer(
                    by_peer=self.masker.distribute(order.round, order.adverts)
                )
            case messages.Confirm():
                return messages.Confirmed(
                    signature=self.masker.confirm(order.round, order.survivors)
                )
        assert isinstance(order, messages.Unmask)
        return messages.ForEachPeer(by_peer=self.masker.unmask(order.round, order.signatures))

    def _update(self, order: Training, weights: Tensors, shared: Tensors, model: str) -> Update:
        task, rounds, started = order.task, self._run.settings.rounds, time.perf_counter()
        self._log(order.counted)
        if self._advance is None:
            note(f"Training from round {task.round:,} of {rounds:,}.")
            self._advance = self._progress.enter_context(bar("Round", rounds, task.round - 1))
        state = State(task.round - 1, weights, shared, {}, {task.client: self._kept_at(order)})

        def train() -> ClientResult:
            (result,) = self._clients.train(self._run.job.placed(state), [task])
            return result

        is_noised = self._run.settings.privacy.adds_noise
        result = paid_update.once(self._paid, task, model, train) if is_noised else train()
        if result.kept and not self._run.job.local and order.counted != self._trained:
            self._warn_if_gone(order.counted)
        self._trained = task.round
        if result.kept or self._kept:
            # The coordinator may yet drop this update, or go back one checkpoint.
            needed = sorted(round_ for round_ in self._kept if round_ <= order.counted)[-2:]
            self._kept = {r: self._kept[r] for r in needed} | {task.round: result.kept}
            self.folder.save_kept(self._kept)
        stats = {name: value.item() for name, value in result.update.stats.items()}
        if all(value.isfinite() for value in result.update.stats.values()):
            self._line = loop.record([task], stats, {}, started)
        self._advance(task.round, phrases.round_detail(stats.get("loss"), self._point))
        return result.update

    def watch(self, order: messages.Watch, weights: Tensors) -> messages.SitePoint | None:
        if (watched := self._run.run_data.watched) is None:
            return None
        self._point = point = self._clients.watch(self._state(order, weights))
        if self._line and self._line.round == order.round:
            self._line = self._line.changed(**dict(point))
        return messages.SitePoint(images=len(watched.images), **point.plain())

    def finish(self, order: messages.Finish, weights: Tensors) -> Evaluation | None:
        self._log(order.counted)
        self._progress.close()
        self._paid.unlink(missing_ok=True)
        if self.masker:
            self.masker.forget()
        self._advance, self._run.state = None, self._state(order, weights)
        self._run.save_model()
        note(f"Saved the final model in {self.folder.path}.")
        evaluation, earlier = self._run.score()
        self._run.finish(evaluation, earlier, local_baseline.by_site(self._run, evaluation))
        return evaluation and messages.shareable(evaluation)

    def _state(self, order: messages.Watch | messages.Finish, weights: Tensors) -> State:
        return State(order.round, weights, {}, {}, {0: self._kept_at(order)})

    def _kept_at(self, order: messages.WithModel) -> Tensors:
        if self._run.job.local:
            self._warn_if_gone(order.counted)
        rounds = [round_ for round_ in self._kept if round_ <= order.counted]
        return self._kept[max(rounds)] if rounds else {}

    def _warn_if_gone(self, counted: int) -> None:
        if counted and counted not in self._kept:
            warn(f"What this site kept in round {counted} is gone from {self.folder.path}.")

    def _log(self, counted: int) -> None:
        if self._line and self._logged < self._line.round == counted:
            self.folder.log(self._line)
            self._plot(self._line)
            self._logged = counted
