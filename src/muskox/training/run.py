"""Training, saving and scoring a run. Simulations, coordinators and sites all use this class."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

from muskox import machine
from muskox.data.decoders import windowing
from muskox.errors import MuskoxError
from muskox.evaluation.runs import refusals, trade
from muskox.evaluation.runs import scorer as scores
from muskox.events import bar
from muskox.report import phrases, writer
from muskox.state import ADVISER_HEAD, CLASS_COUNTS, EPS_SHARE, UNKNOWN, State, strip_prefix
from muskox.store.evaluations import EarlierRound, Evaluation, SiteRow, UnknownRecord
from muskox.store.records import ModelCard, PrivacyRecord, RoundRecord, Summary
from muskox.training import backends, calibration, loop, server_step, tensorboard
from muskox.training.guard import RuinedError
from muskox.training.learning_curves import LearningCurves
from muskox.training.measurements import eps_check, unknown
from muskox.training.setup import notices
from muskox.training.setup.prepared_run import PreparedRun


class TrainingRun(PreparedRun):
    def begin(self) -> None:
        folder, done, rounds = self.folder, self.state.round, self.settings.rounds
        notices.announce(self.job, self.record, self.run_data, self._recipe, done, folder.path)
        if done < rounds:
            notices.announce_cost(self.job, self.state, self.run_data)
        folder.save_record(self.record)
        if self.run_data.split:
            folder.save_split(self.run_data.split)
        if self.job.frozen and not self._follows:
            folder.save_frozen(self.job.frozen_weights())
        if self.job.adviser and not (done or self._follows):
            folder.save_adviser(self.job.adviser.backbone_weights(), {})
        if self.run_data.seen is not None:
            self.run_data.seen.add_to(folder)
        if not self._follows:
            folder.rewind(done)
            folder.drop_damaged_checkpoint()

    def tensorboard_writer(self) -> AbstractContextManager[Callable[[RoundRecord], None]]:
        return tensorboard.open_writer(self.folder, is_on=self.settings.report.tensorboard)

    @contextmanager
    def local_clients(self) -> Iterator[loop.LocalClients]:
        curves = LearningCurves(self.job, self.run_data.watched)
        with backends.start(self.job) as backend:
            yield loop.LocalClients(self.job, backend, curves, self.accounts)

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
        ):
            try:
                for state, line in loop.rounds(self.job, self.state, working, self.folder):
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
            except RuinedError:
                self.save_model()
                raise

    def save_model(self, class_counts: Sequence[int] = (), temperature: float = 1.0) -> None:
        """The arguments give its `Population`, where the images are on other machines."""
        model, is_balanced, population = self.job.model, self.settings.objective.prior, None
        weights = self.job.frozen_weights() | server_step.model_weights(self.state)
        model.load_state_dict(weights)
        is_private = self.settings.privacy.adds_noise  # so only what was paid for goes into it
        is_known = self.settings.data.labelled and not is_private
        if (is_private or not self.run_data.shards) and CLASS_COUNTS in self.state.pooled:
            class_counts = self.state.pooled[CLASS_COUNTS].long().tolist()
        if class_counts:
            population = calibration.assume_population(class_counts, is_balanced=is_balanced)
            population = population.changed(temperature=1.0 if is_private else temperature)
        elif self.run_data.shards and is_known:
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
            masked = PrivacyRecord(epsilon=None, delta=None, secure_aggregation=True)
            return masked if is_masked else None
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
