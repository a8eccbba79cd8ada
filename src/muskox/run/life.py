"""The life of a run: build, begin, rounds, score, finish. Every edge lives it through this code."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from muskox import extras, machine
from muskox.config import keys
from muskox.config.settings import Settings
from muskox.core import State, Tensors
from muskox.data import depth
from muskox.errors import MuskoxError
from muskox.events import bar, warn
from muskox.methods import registry
from muskox.methods.functions import Loss
from muskox.report import phrases
from muskox.round import server_step, trainers
from muskox.round.job import Job
from muskox.run import (
    board,
    calibrator,
    first_model,
    identity,
    loop,
    notices,
    progress,
    replay,
    reports,
    scores,
    warm_start,
)
from muskox.run.accounts import Accounts
from muskox.run.choices import Choices
from muskox.run.monitor import Monitor
from muskox.run.supply import Supplier
from muskox.store.evaluations import EarlierRound, Evaluation, SiteRow
from muskox.store.records import ModelCard, PrivacyRecord, RoundRecord, RunRecord, Summary
from muskox.store.run_folder import RunFolder


@dataclass(frozen=True)
class Own:
    """What was passed as an object, in Python."""

    model: nn.Module | None = None
    loss: Loss | None = None
    same_code: bool = False  # the user's word that a stored run had this code

    @property
    def names(self) -> dict[str, str]:
        given = {"model": self.model, "objective": self.loss}
        return {kind: registry.own_name(each) for kind, each in given.items() if each is not None}


class Life:
    def __init__(
        self,
        folder: RunFolder,
        given: Settings,
        supplier: Supplier,
        own: Own = Own(),  # it is frozen
        *,
        follows: bool = False,
        accounts: Accounts | None = None,
    ) -> None:
        """Builds the run. Nothing is written, so a refusal loses nothing.

        A run that `follows` gets its weights and its rounds from another, as a site's does.
        """
        self.folder, self._own, self._follows = folder, own, follows
        # Training overwrites the module's weights, and a site that trains alone needs the first.
        self.own = replace(own, model=copy.deepcopy(own.model)) if given.evaluation.alone else own
        device, stored = machine.device(given.device), folder.record()
        earlier = None if follows else stored
        saved = progress.saved_state(folder, given.rounds) if earlier else None
        start = warm_start.read(given.model.start, earlier if saved else None)
        methods = registry.of(keys.table(given), own.loss)
        scores.check(given)
        trainers.check_methods(given, methods)
        self.accounts = accounts or Accounts(folder.path / "budget.json")
        if given.report.tensorboard:
            extras.require("tensorboard")
        survey = supplier.survey()
        if isinstance(given.data.window, list) and not (survey.window or follows):
            warn("data.window is for pictures of over 8 bits, and these have none.")
        choices = Choices(given, methods, survey, earlier.settings if earlier else {}, start)
        supply = supplier.supply(choices.layout)
        self.supply = supply = supply.with_owners() if given.evaluation.alone else supply
        device = device if supply.shards else torch.device("cpu")
        self.settings = settings = choices.resolved(supply.count, device)
        self._picked = choices.picked(settings)
        methods = registry.of(keys.table(settings), own.loss)
        self.record = RunRecord(
            settings=keys.table(settings),
            method=methods.label,
            own=own.names,
            code=identity.code(settings),
            classes=supply.classes,
            data=supply.record,
            first_weights=None
            if own.model is None
            else identity.weights_hash(own.model.state_dict()),
            start_weights=identity.start_hash(settings.model.start),
            federation=supply.federation,
        )
        if stored:
            identity.refuse_other_run(
                folder.path, stored, self.record, methods.idle, same_code=own.same_code
            )
        # A replay begins at the first weights, which format 1 did not keep.
        replays = bool(own.names) and not own.same_code and settings.model.start == "none"
        is_new = not follows and (not saved or (replays and not folder.first_weights()))
        model = first_model.build(settings, supply.classes, own.model, start, is_new=is_new)
        self.job = Job(settings, model, methods, supply.on(device), device)
        trainers.check_gradients(self.job)
        self.state = self.job.placed(
            self._resumed(earlier, saved) if earlier and saved else self.job.first_state()
        )

    def _resumed(self, earlier: RunRecord, saved: State) -> State:
        changes = identity.schedule_changes(earlier, saved.round, self.settings.rounds)
        is_first = earlier.first_weights == self.record.first_weights
        self.record = self.record.changed(
            schedule_changes=changes,
            first_weights=earlier.first_weights,
            start_weights=earlier.start_weights,
            unchecked=(earlier.is_unchecked and bool(self._own.names)) or None,
        )
        # Format 1's checkpoints hold the frozen weights too, and so does a finished model.
        every = saved.weights
        if not self.job.frozen <= every.keys():
            every = self.folder.frozen() | every
        _refuse_other_shapes(self.folder, self.job, every)
        self.job.model.load_state_dict(
            {name: every[name] for name in self.job.frozen}, strict=False
        )
        saved = replace(saved, weights=self.job.trained(every))
        if self._own.names and not self._own.same_code:
            first = self.job.first_state()
            # A start's weights are not loaded on a resume, and its folder may be gone.
            is_built = is_first and self.settings.model.start == "none"
            weights = self.folder.first_weights() or (first.weights if is_built else None)
            if weights:
                began = replace(first, weights=weights)
                saved = replay.verified(
                    self.job, self.folder, began, saved, is_old=earlier.is_unchecked
                )
            else:
                replay.without_first_weights(self.folder, earlier)
        if not is_first:  # a script may draw new weights each time that it runs
            warn(
                "This run began from other weights than your module now has, and carries on from "
                "its own. To train from these, give another out."
            )
        return saved

    def begin(self) -> None:
        folder, done, rounds = self.folder, self.state.round, self.settings.rounds
        notices.of_the_start(
            self.job, self.record, self.supply, picked=self._picked, done=done, out=folder.path
        )
        if done < rounds and not self._follows:
            notices.of_the_cost(self.job, self.state, self.supply)
        folder.save_record(self.record)
        if self.supply.split:
            folder.save_split(self.supply.split)
        if self.job.frozen and not self._follows:
            folder.save_frozen(self.job.frozen_weights())
        if self._own.names and not done:
            folder.save_first_weights(self.state.weights)
        if self.supply.shards:
            tuned_on = [h.images for part, h in self.supply.held_out.items() if part != "test"]
            hashes = [each.hashes() for each in self.supply.shards + tuned_on]
            if (groups := self.supply.groups) is not None:
                hashes.append(groups[groups >= 0])
            folder.add_seen(torch.cat(hashes))
        if not self._follows:
            folder.rewind(done)
            folder.drop_damaged_checkpoint()

    def board(self) -> AbstractContextManager[Callable[[RoundRecord], None]]:
        return board.opened(self.folder, is_on=self.settings.report.tensorboard)

    def local_clients(self) -> AbstractContextManager[loop.LocalClients]:
        return loop.on_this_machine(self.job, Monitor(self.job, self.supply.watched), self.accounts)

    def train(
        self,
        clients: loop.Clients | None = None,
        *,
        on_round: Callable[[RoundRecord], object] | None = None,
        keeps: Callable[[State], bool] = lambda state: False,
    ) -> None:
        """The rounds that are left, on this machine unless `clients` are given."""
        last, shown = self.settings.rounds, None
        if self.state.round == last:
            with self.board():
                return
        with (
            self.board() as plot,
            nullcontext(clients) if clients else self.local_clients() as working,
            bar("Round", last, self.state.round) as advance,
        ):
            for state, line in loop.rounds(self.job, self.state, working):
                is_wanted = state.round > last - self.settings.evaluation.last or keeps(state)
                if is_wanted and state.round < last:
                    self.folder.keep_round(state.round, server_step.delivered(state))
                self.folder.commit(state, line, is_last=state.round == last)
                plot(line)
                self.state, shown = state, line if line.on else shown
                advance(state.round, phrases.round_detail(line.loss, shown))
                if on_round:
                    on_round(line)

    def save_model(self, class_counts: Sequence[int] = ()) -> None:
        """`class_counts` give the prevalence, where the images are on other machines."""
        model, is_balanced, population = self.job.model, self.settings.objective.prior, None
        weights = self.job.frozen_weights() | server_step.delivered(self.state)
        model.load_state_dict(weights)
        if self.settings.privacy.adds_noise:
            pass  # the model may be published, and counts and ranges of the images are not covered
        elif class_counts:
            population = calibrator.assumed(class_counts, is_balanced=is_balanced)
        elif self.supply.shards and self.settings.data.labelled:
            population = calibrator.measured(model, self.supply, is_balanced=is_balanced)
        card = ModelCard(
            model=self.settings.model.model_copy(update={"start": "none"}),
            input_shape=self.settings.input_shape,
            classes=model.class_names,
            rounds=self.state.round,
            code={k: v for k, v in self.record.code.items() if k == self.settings.model.name},
            window=depth.of_setting(self.settings.data.window),
            population=population,
        )
        self.folder.save_model(weights, card)

    @cached_property
    def scorer(self) -> scores.Scorer | None:
        """None where this machine has no images to score."""
        if held := self.supply.held_out.get(self.settings.evaluation.on):
            train, tallies = self.supply.train_other, self._follows and self.settings.sends_counts
            return scores.Scorer(self.folder, self.settings, self.job.model, held, train, tallies)
        return None

    def score(self) -> tuple[Evaluation | None, list[EarlierRound]]:
        """The saved model's figures, and those of the rounds that `evaluation.last` asks for."""
        if self.scorer is None:
            return None, []
        evaluation = self.scorer.final(self.state.round)
        earlier = self.scorer.earlier_rounds()
        self.scorer.save_examples(self.state.round)
        return evaluation, earlier

    def finish(
        self,
        evaluation: Evaluation | None,
        earlier: Sequence[EarlierRound],
        by_site: Sequence[SiteRow] = (),
    ) -> Summary:
        lines = self.folder.metrics()
        sent = [line.bytes_sent for line in lines if line.bytes_down]
        summary = Summary(
            classes=self.record.classes,
            clean=evaluation.clean if evaluation else None,
            robust=evaluation.robust if evaluation else None,
            rounds=self.state.round,
            schedule_changes=self.record.schedule_changes,
            skipped=len(self.record.data.skipped),
            training_seconds=round(sum(line.seconds for line in lines), 1),
            bytes_per_round=sum(sent) // len(sent) if sent else None,
            evaluation=evaluation,
            earlier_rounds=list(earlier),
            by_site=list(by_site),
            privacy=self._privacy(lines),
        )
        self.folder.save_summary(summary)
        reports.write_report([self.folder], self.folder.report)
        return summary

    def _privacy(self, lines: list[RoundRecord]) -> PrivacyRecord | None:
        privacy = self.settings.privacy
        is_masked = privacy.secure_aggregation and self.record.federation is not None
        if not privacy.adds_noise:
            return (
                PrivacyRecord(epsilon=None, delta=None, secure_aggregation=True)
                if is_masked
                else None
            )
        stated = (row.epsilon or 0 for line in lines for row in line.clients)
        spent = max([self.accounts.spent(privacy.delta), *stated])
        return PrivacyRecord(epsilon=spent, delta=privacy.delta, secure_aggregation=is_masked)


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not machine.is_out_of_memory(error):
            raise
        raise MuskoxError(
            "There is not enough memory. Lower workers, which keeps the run and its result, or "
            "else training.batch_size or image_size."
        ) from error


def _refuse_other_shapes(folder: RunFolder, job: Job, saved: Tensors) -> None:
    now, then = ({k: v.shape for k, v in w.items()} for w in (job.model.state_dict(), saved))
    if now != then:
        raise MuskoxError(
            f"{folder.path} holds a different run: its model has other layers, or a file of its "
            "weights is gone. Nothing was changed. Give another out."
        )
