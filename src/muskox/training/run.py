"""A training run from start to end. Simulations, coordinators and sites all use this class."""

import copy
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from muskox import extras, machine
from muskox.config.recipes import Recipe
from muskox.data.decoders import windowing
from muskox.errors import MuskoxError
from muskox.evaluation.runs import refusals, trade
from muskox.evaluation.runs import scorer as scores
from muskox.events import bar, warn
from muskox.methods import registry
from muskox.methods.function_adapters import Loss
from muskox.privacy.accountant import Accountant
from muskox.report import phrases, writer
from muskox.state import (
    ADVISER_HEAD,
    CLASS_COUNTS,
    EPS_SHARE,
    UNKNOWN,
    State,
    Tensors,
    strip_prefix,
)
from muskox.store import tensor_files
from muskox.store.evaluations import EarlierRound, Evaluation, SiteRow
from muskox.store.records import ModelCard, PrivacyRecord, RoundRecord, RunRecord, Summary
from muskox.store.run_folder import RunFolder
from muskox.store.unknown import UnknownRecord
from muskox.training import calibration, loop, server_step, tensorboard
from muskox.training.client import privacy_checks
from muskox.training.guard import RuinedError
from muskox.training.job import Job
from muskox.training.learning_curves import LearningCurves
from muskox.training.measurements import eps_check, unknown
from muskox.training.setup import (
    auto,
    checks,
    initial_model,
    notices,
    object_hash,
    resume,
    stored_state,
    warm_start,
)
from muskox.training.setup.run_data import DataLayout, DataProvider, SimulatedData


@dataclass(frozen=True)
class UserObjects:
    """What was passed as an object, in Python."""

    model: nn.Module | None = None
    loss: Loss | None = None
    same_code: bool = False  # the user's word that a stored run had this code

    @property
    def names(self) -> dict[str, str]:
        given = {"model": self.model, "objective": self.loss}
        return {
            kind: registry.name_object(each) for kind, each in given.items() if each is not None
        }


NO_OBJECTS = UserObjects()


class TrainingRun:
    def __init__(
        self,
        folder: RunFolder,
        recipe: Recipe,
        provider: DataProvider,
        own: UserObjects = NO_OBJECTS,
        *,
        follows: bool = False,
        accounts: Accountant | None = None,
    ) -> None:
        """Builds the run. Nothing is written, so a refusal loses nothing.

        For a stored run, `recipe` comes from `resume.restore_recipe`. A run that `follows` gets its
        settings, its weights and its rounds from another, as a site's does.
        """
        self.folder, self._recipe, self._follows, given = folder, recipe, follows, recipe.settings
        # Training overwrites the module's weights, and a site that trains alone needs the first.
        self.own = replace(own, model=copy.deepcopy(own.model)) if given.evaluation.alone else own
        self.accounts = accounts or Accountant(folder.path / "budget.json")
        device, stored = machine.device(given.device), folder.record()
        earlier = None if follows else stored
        saved = stored_state.load_state(folder, given.rounds) if earlier else None
        start = None if saved else warm_start.read(given.model.start)
        has_gpu = device.type != "cpu" and isinstance(provider, SimulatedData)
        layout = self._layout(provider, earlier, start, has_gpu=has_gpu)
        data = provider.provide(layout).without(folder.seen())
        self.run_data = data = data.with_owners() if given.evaluation.alone else data
        device = device if data.shards else torch.device("cpu")
        self.settings = settings = auto.from_counts(layout.settings, data.count, device)
        methods = registry.build_methods(settings, own.loss)
        self.record = self._record(methods.label, earlier)
        if stored:
            resume.refuse_other_inputs(folder, stored, self.record, same_code=own.same_code)
        is_new = not (follows or saved)
        model, adviser, fetched = initial_model.build(
            folder, settings, data.classes, own.model, start, is_new=is_new, follows=follows
        )
        fetched = ((earlier and earlier.pretrained) or {}) | fetched
        self.record = self.record.changed(pretrained=fetched or None)
        adviser, validation = adviser and adviser.to(device), data.deal_validation()
        self.job = Job(settings, model, methods, data.on(device), device, validation, adviser)
        privacy_checks.check_gradients(self.job)
        self.state = self.job.place(
            self._resumed(earlier, saved)
            if earlier and saved
            else eps_check.start(self.job, self.job.first_state())
        )

    def _layout(
        self,
        provider: DataProvider,
        earlier: RunRecord | None,
        start: warm_start.Start | None,
        *,
        has_gpu: bool,
    ) -> DataLayout:
        given = self._recipe.settings
        methods = registry.build_methods(given, self.own.loss)
        scores.check(given)
        privacy_checks.check_methods(given, methods)
        if given.report.tensorboard:
            extras.require("tensorboard")
        if earlier or self._follows:
            kept = earlier.classes if earlier and given.model.start != "none" else []
            layout = DataLayout.from_settings(checks.enforce(given, methods), kept)
        else:
            survey = provider.survey()
            if isinstance(given.data.window, list) and not survey.window:
                warn("data.window is for pictures of over 8 bits, and these have none.")
            settings = auto.from_survey(self._recipe, methods, survey, start, has_gpu=has_gpu)
            layout = DataLayout.from_settings(
                settings, start.card.classes if start and start.card else []
            )
        checks.check(layout.settings, layout.clients)
        return layout

    def _record(self, label: str, earlier: RunRecord | None) -> RunRecord:
        own, recipe, data = self.own, self._recipe, self.run_data
        return RunRecord(
            settings=self.settings,
            preset=earlier.preset if earlier else recipe.preset or resume.NO_PRESET,
            typed=resume.list_typed(recipe, earlier),
            method=label,
            own=own.names,
            own_code=object_hash.hash_objects(own.model, own.loss) if own.names else None,
            code=resume.hash_plugins(self.settings),
            classes=data.classes,
            data=data.record,
            first_weights=None
            if own.model is None
            else tensor_files.hash_weights(own.model.state_dict()),
            start_weights=resume.hash_start(self.settings.model.start),
            federation=data.federation,
            lowered=earlier.lowered if earlier else None,
            private=earlier.private if earlier else self._name_private_state(),
            read_by_first_release=earlier.read_by_first_release if earlier else None,
        )

    def _name_private_state(self) -> str | None:
        if not (self.settings.privacy.adds_noise and self.run_data.shards):
            return None
        return stored.private if (stored := self.folder.record()) else secrets.token_hex(16)

    def _resumed(self, earlier: RunRecord, saved: State) -> State:
        is_first = earlier.first_weights == self.record.first_weights
        self.record = self.record.changed(
            schedule_changes=resume.schedule_changes(earlier, saved.round, self.settings.rounds),
            first_weights=earlier.first_weights,
            start_weights=earlier.start_weights,
        )
        # A finished model holds the frozen weights too, as the first release's checkpoints did.
        every = saved.weights
        if not self.job.frozen <= every.keys():
            every = self.folder.frozen() | every
        _refuse_other_shapes(self.folder, self.job, every)
        self.job.model.load_state_dict(
            {name: every[name] for name in self.job.frozen}, strict=False
        )
        if not is_first:  # a script may draw new weights each time that it runs
            warn(
                "This run began from other weights than your module now has, and carries on from "
                "its own. To train from these, give another out."
            )
        saved = eps_check.restore(saved, earlier.lowered)
        return replace(saved, weights=self.job.select_trained(every))

    def begin(self) -> None:
        folder, done, rounds = self.folder, self.state.round, self.settings.rounds
        notices.announce(self.job, self.record, self.run_data, self._recipe, done, folder.path)
        if done < rounds and not self._follows:
            notices.announce_cost(self.job, self.state, self.run_data)
        folder.save_record(self.record)
        if self.run_data.split:
            folder.save_split(self.run_data.split)
        if self.job.frozen and not self._follows:
            folder.save_frozen(self.job.frozen_weights())
        if self.job.adviser and not (done or self._follows):
            folder.save_adviser(self.job.adviser.backbone_weights(), {})
        if self.run_data.seen is not None:
            folder.add_seen(self.run_data.seen)
        if not self._follows:
            folder.rewind(done)
            folder.drop_damaged_checkpoint()

    def tensorboard_writer(self) -> AbstractContextManager[Callable[[RoundRecord], None]]:
        return tensorboard.open_writer(self.folder, is_on=self.settings.report.tensorboard)

    def local_clients(self) -> AbstractContextManager[loop.LocalClients]:
        return loop.start_local_clients(
            self.job, LearningCurves(self.job, self.run_data.watched), self.accounts
        )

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
            with self.tensorboard_writer():
                return
        with (
            self.tensorboard_writer() as plot,
            nullcontext(clients) if clients else self.local_clients() as working,
            bar("Round", last, self.state.round) as advance,
            self._saving_if_ruined(),
        ):
            for state, line in loop.rounds(self.job, self.state, working):
                is_wanted = state.round > last - self.settings.evaluation.last or keeps(state)
                if is_wanted and state.round < last:
                    self.folder.keep_round(state.round, server_step.model_weights(state))
                self.folder.commit(state, line, is_last=state.round == last)
                plot(line)
                notices.announce_findings(self.settings, self.state, state)
                self.state, shown = state, line if line.on else shown
                advance(state.round, phrases.describe_round(line.loss, shown))
                if on_round:
                    on_round(line)

    @contextmanager
    def _saving_if_ruined(self) -> Iterator[None]:
        try:
            yield
        except RuinedError:
            self.save_model()
            raise

    def save_model(self, class_counts: Sequence[int] = (), temperature: float = 1.0) -> None:
        """The arguments give its `Population`, where the images are on other machines."""
        model, is_balanced, population = self.job.model, self.settings.objective.prior, None
        weights = self.job.frozen_weights() | server_step.model_weights(self.state)
        model.load_state_dict(weights)
        is_private = self.settings.privacy.adds_noise  # so only what was paid for goes into it
        if (is_private or not self.run_data.shards) and CLASS_COUNTS in self.state.pooled:
            class_counts = self.state.pooled[CLASS_COUNTS].long().tolist()
        if class_counts:
            population = calibration.assume_population(class_counts, is_balanced=is_balanced)
            population = population.changed(temperature=1.0 if is_private else temperature)
        elif self.run_data.shards and self.settings.data.labelled and not is_private:
            population = calibration.measure_population(
                model, self.run_data, is_balanced=is_balanced
            )
        card = ModelCard(
            model=self.settings.model.model_copy(update={"start": "none"}),
            input_shape=self.settings.input_shape,
            classes=model.class_names,
            rounds=self.state.round,
            code={k: v for k, v in self.record.code.items() if k == self.settings.model.name},
            window=windowing.from_setting(self.settings.data.window),
            pad=self.settings.data.pad,
            population=population,
        )
        if self.job.adviser and (head := strip_prefix(ADVISER_HEAD, self.state.pooled)):
            self.folder.save_adviser(self.job.adviser.backbone_weights(), head)
        self.folder.save_model(weights, card)
        if EPS_SHARE in self.state.pooled:
            self.record = self.record.changed(lowered=eps_check.summarise(self.state))
            self.folder.save_record(self.record)
        is_known = self.settings.data.labelled and not self.settings.privacy.adds_noise
        if is_known and not self.folder.unknown():
            self._save_unknown_check()

    def _save_unknown_check(self) -> None:
        fitted = strip_prefix(UNKNOWN, self.state.pooled)
        if "threshold" not in fitted:  # one site's images would make the others' unknown
            fitted = {} if self.record.federation else unknown.fit_here(self.job)
        if fitted and (images := int(fitted.pop("images"))) > 1:
            uses, rounds = self.job.adviser is not None, self.state.round
            record = UnknownRecord(rounds=rounds, uses_adviser=uses, validated=images)
            self.folder.save_unknown(fitted, record)

    @cached_property
    def scorer(self) -> scores.Scorer | None:
        """None where this machine has no images to score."""
        if held := self.run_data.held_out.get(self.settings.evaluation.on):
            train, tallies = self.run_data.train_other, self._follows and self.settings.sends_counts
            return scores.Scorer(
                self.folder, self.record.scored_settings, self.job.model, held, train, tallies
            )
        return None

    def score(self) -> tuple[Evaluation | None, list[EarlierRound]]:
        """The saved model's figures, and those of the rounds that `evaluation.last` asks for."""
        if self.scorer is None:
            return None, []
        evaluation = self.scorer.score_final(self.state.round)
        if evaluation.samples and self.job.adviser and self.run_data.shards:
            settings, parts = self.record.scored_settings, self.run_data.held_out
            trade.save_curves(self.folder, settings, self.job.model, parts, evaluation)
        earlier = self.scorer.score_earlier_rounds()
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
        if evaluation and evaluation.samples:
            own = self.run_data.held_out.get(self.settings.evaluation.on)
            refusals.save_rates(self.folder, self.record.scored_settings, self.job.model, own)
        writer.write_report([self.folder], self.folder.report)
        return summary

    def _privacy(self, lines: list[RoundRecord]) -> PrivacyRecord | None:
        privacy = self.settings.privacy
        is_masked = privacy.masks and self.record.federation is not None
        if not privacy.adds_noise:
            return (
                PrivacyRecord(epsilon=None, delta=None, secure_aggregation=True)
                if is_masked
                else None
            )
        stated = (row.epsilon or 0 for line in lines for row in line.clients)
        spent = max([self.accounts.spent(privacy.delta), *stated])
        record = PrivacyRecord(epsilon=spent, delta=privacy.delta, secure_aggregation=is_masked)
        return record.changed(is_by_group=privacy.unit == "group" and bool(self.record.data.groups))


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
