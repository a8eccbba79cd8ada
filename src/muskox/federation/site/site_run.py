"""A site's part in one run: it trains, masks and scores when the coordinator asks."""

import hashlib
import time
from contextlib import ExitStack
from functools import partial

from pydantic import BaseModel

from muskox.documents import digest
from muskox.events import Advance, bar, note, warn
from muskox.federation.protocol import messages
from muskox.federation.site import last_private_update
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation.masker import Masker
from muskox.report import phrases
from muskox.state import ClientResult, State, Tensors, Update
from muskox.store.evaluations import Evaluation
from muskox.store.records import Point, RoundRecord
from muskox.training import local_baseline, loop
from muskox.training.codecs.chain import Chain, Codec
from muskox.training.codecs.fixed_point import FixedPoint
from muskox.training.codecs.masking import Masking
from muskox.training.run import TrainingRun

Training = messages.Train | messages.TrainMasked


class SiteRun:
    def __init__(
        self, run: TrainingRun, prepare: Packet, stack: ExitStack, masker: Masker | None
    ) -> None:
        """`prepare` is the request that began it. What it starts is left on `stack`."""
        self.run, self.folder, self._masker = run, run.folder, masker
        self._settings_hash, self._frozen_hash = _hash(prepare.header), _hash(prepare.tensors)
        run.begin()
        self._clients = stack.enter_context(run.local_clients())
        self._plot = stack.enter_context(run.tensorboard_writer())
        self._progress = stack.enter_context(ExitStack())
        self._advance: Advance | None = None
        self._kept, self._last_trained = self.folder.kept(), 0
        self._last_logged = max((line.round for line in self.folder.metrics()), default=0)
        self._line: RoundRecord | None = None  # it waits for its point of the curves
        self._point: Point | None = None
        self._paid = self.folder.path / "paid-update.safetensors"

    def train(self, request: Training, packet: Packet, sent: dict[str, Tensors]) -> Packet:
        """`sent` are the packet's tensors."""
        run, task, privacy = self.run, request.task, self.run.settings.privacy
        model_hash = digest([self._frozen_hash, _hash(packet.tensors)])
        masking = self._masking_codecs(request, model_hash)
        if not (privacy.adds_noise or self._last_trained):
            run.accounts.note_unprotected()
        kept = {task.client: self._kept_at(request)}
        state = State(
            task.round - 1,
            sent["weights"],
            sent.get("shared", {}),
            {},
            kept,
            sent.get("pooled", {}),
        )
        change = Chain(run.job, state, masking).encode(self._train(request, state, model_hash))
        spent = run.accounts.spent(privacy.delta) if privacy.adds_noise else None
        reply = messages.TrainReply(
            round=task.round, examples=change.examples, share=change.share, epsilon=spent
        )
        return Packet(reply.encode(), messages.pack_change(change))

    def _masking_codecs(self, request: Training, model_hash: str) -> list[Codec]:
        if not isinstance(request, messages.TrainMasked):
            return []
        assert self._masker is not None
        round_, planned, stats = request.task.round, request.planned_shares, request.stats
        self._masker.check_ready(round_)
        # Another scale for each site would weigh one of them far above the rest of the sum.
        agreed = digest([self._settings_hash, model_hash, planned, stats])
        masks = partial(self._masker.take_masks, round_, request.boxes, agreed)
        return [FixedPoint(self.run.job, planned, stats, {}), Masking(masks)]

    def answer_masking(self, request: messages.AnyRequest) -> BaseModel:
        """The stages of a masked round, other than the training."""
        masker = self._masker
        assert masker is not None
        match request:
            case messages.Advertise():
                return masker.advertise(request.round)
            case messages.Distribute():
                boxes = masker.distribute(request.round, request.adverts)
                return messages.SharesReply(by_peer=boxes)
            case messages.Confirm():
                signature = masker.confirm(request.round, request.survivors)
                return messages.ConfirmReply(signature=signature)
        assert isinstance(request, messages.Unmask)
        return messages.SharesReply(by_peer=masker.unmask(request.round, request.signatures))

    def _train(self, request: Training, state: State, model_hash: str) -> Update:
        task, rounds, started = request.task, self.run.settings.rounds, time.perf_counter()
        self._log(request.counted)
        if self._advance is None:
            note(f"Training from round {task.round:,} of {rounds:,}.")
            self._advance = self._progress.enter_context(bar("Round", rounds, task.round - 1))

        def train() -> ClientResult:
            (result,) = self._clients.train(self.run.job.place(state), [task])
            return result

        is_private = self.run.settings.privacy.adds_noise
        result = (
            last_private_update.train_once(self._paid, task, model_hash, train)
            if is_private
            else train()
        )
        if result.kept and not self.run.job.local and request.counted != self._last_trained:
            self._warn_if_gone(request.counted)
        self._last_trained = task.round
        if result.kept or self._kept:
            # The coordinator may yet drop this update, or go back one checkpoint.
            needed = sorted(round_ for round_ in self._kept if round_ <= request.counted)[-2:]
            self._kept = {r: self._kept[r] for r in needed} | {task.round: result.kept}
            self.folder.save_kept(self._kept)
        stats = {name: value.item() for name, value in result.update.stats.items()}
        if all(value.isfinite() for value in result.update.stats.values()):
            self._line = loop.make_record([task], stats, {}, started)
        self._advance(task.round, phrases.describe_round(stats.get("loss"), self._point))
        return result.update

    def evaluate(
        self, request: messages.Evaluate, sent: dict[str, Tensors]
    ) -> messages.SitePoint | None:
        if (held_out := self.run.run_data.watched) is None:
            return None
        self._point = point = self._clients.evaluate(self._state(request, sent))
        if self._line and self._line.round == request.round:
            self._line = self._line.changed(**dict(point))
        return messages.SitePoint(images=len(held_out.images), **point.plain())

    def finish(self, request: messages.Finish, sent: dict[str, Tensors]) -> Evaluation | None:
        self._log(request.counted)
        self._progress.close()
        self._paid.unlink(missing_ok=True)
        if self._masker:
            self._masker.forget()
        self._advance, self.run.state = None, self._state(request, sent)
        self.run.save_model()
        note(f"Saved the final model in {self.folder.path}.")
        evaluation, earlier = self.run.score()
        self.run.finish(evaluation, earlier, local_baseline.add_baselines(self.run, evaluation))
        return evaluation and messages.shareable(evaluation)

    def _state(
        self, request: messages.Evaluate | messages.Finish, sent: dict[str, Tensors]
    ) -> State:
        kept = {0: self._kept_at(request)}
        return State(request.round, sent["weights"], {}, {}, kept, sent.get("pooled", {}))

    def _kept_at(self, request: messages.ModelRequest) -> Tensors:
        if self.run.job.local:
            self._warn_if_gone(request.counted)
        rounds = [round_ for round_ in self._kept if round_ <= request.counted]
        return self._kept[max(rounds)] if rounds else {}

    def _warn_if_gone(self, counted: int) -> None:
        if counted and counted not in self._kept:
            warn(f"What this site kept in round {counted} is gone from {self.folder.path}.")

    def _log(self, counted: int) -> None:
        if self._line and self._last_logged < self._line.round == counted:
            self.folder.log(self._line)
            self._plot(self._line)
            self._last_logged = counted


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
