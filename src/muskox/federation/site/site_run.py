"""A site's part in one run: it trains, masks and scores when the coordinator asks."""

import time
from contextlib import ExitStack
from dataclasses import replace

import torch

from muskox.documents import digest
from muskox.events import Advance, bar, note, warn
from muskox.federation import audit
from muskox.federation.protocol import figures, messages
from muskox.federation.protocol.run_config import RefusedSettingsError
from muskox.federation.site import last_private_update, stages
from muskox.federation.site.consent import ConsentGuard
from muskox.federation.site.request_checks import RequestReader
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import primitives
from muskox.privacy.secure_aggregation.masker import Masker
from muskox.privacy.secure_aggregation.memory import StaleError
from muskox.privacy.secure_aggregation.rules import Cohort, Label
from muskox.report import phrases
from muskox.state import CLASS_COUNTS, ClientResult, State, Tensors, Update, layout
from muskox.store.records import Point, RoundRecord
from muskox.store.run_folder import RunFolder
from muskox.training import calibration, local_baseline, loop
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.fixed_point import OutOfRangeError, to_words
from muskox.training.run import TrainingRun

_Figures = messages.SitePoint | messages.FinishReply
_MOST = 2.0**30  # of a figure. To fail on a larger one would show which site has it


class SiteRun:
    def __init__(
        self,
        run: TrainingRun,
        prepare: Packet,
        stack: ExitStack,
        consent: ConsentGuard,
        masker: Masker | None,
    ) -> None:
        """`prepare` is the request that began it. What it starts is left on `stack`."""
        self.run, self.folder, self._consent, self._masker = run, run.folder, consent, masker
        self._settings_hash = digest(audit.measure(header=prepare.header))
        self._frozen_hash = digest(audit.measure(tensors=prepare.tensors))
        self._reader = RequestReader(run.job, run.state)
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
        # The model that it has last scored, as a hash, and any figures for a masked sum.
        self._found: tuple[Label | None, str, _Figures | None] = None, "", None
        self._last_sums: list[tuple[State, Tensors]] = []  # each with the state that it came from

    def answer(self, request: messages.ModelRequest, packet: Packet) -> Packet:
        state, model = self._reader.read(request, packet.tensors)
        model, task = digest([self._frozen_hash, model]), getattr(request, "task", None)
        is_bound = self._masker and not isinstance(request, messages.Finish)
        self._consent.check_request(task, {state.round: model} if is_bound else {})
        state = replace(state, clients={task.client if task else 0: self._kept_at(request)})
        if isinstance(request, messages.Train):
            return self._send_update(request, state, model)
        if isinstance(request, messages.Evaluate):
            return Packet(self._evaluate(state, model).encode())
        return Packet(self._finish(request, state, model).encode())

    def add_up(self, request: messages.Stage | messages.AddUp) -> Packet:
        if (masker := self._masker) is None:
            raise RefusedSettingsError("Refused a request for a masked run, which this is not.")
        label, model, found = self._found
        if not isinstance(request, messages.AddUp):
            has_counts = self._consent.policy.shares_scores and bool(self.run.run_data.watched)
            if request.label.step == "score" and isinstance(request, messages.Advertise):
                if label != request.label:  # or the coordinator could make it abstain
                    raise StaleError
                has_counts = found is not None
            has_counts |= masker.founders.is_noised(request.label)
            return Packet(stages.answer(masker, request, abstains=not has_counts).encode())
        is_on_panel = self._check_panel(masker, request.cohort)
        if label != request.label or (is_on_panel and not found):
            raise StaleError
        own, classes = found if is_on_panel else None, self.run.job.model.classes
        if request.outline and not isinstance(own, messages.SitePoint):
            counts = figures.count_score(own, request.outline, classes)
        else:
            counts = figures.count_point(own if isinstance(own, messages.SitePoint) else None)
        terms = digest([self._settings_hash, model])
        counts = {k: v.double().nan_to_num().clamp(-_MOST, _MOST) for k, v in counts.items()}
        return stages.add_up(masker, request, {"wide": to_words(counts)}, terms)

    def _check_panel(self, masker: Masker, cohort: Cohort) -> bool:
        """Whether this site is on it."""
        count, least = masker.founders.count(cohort.panel), self._consent.policy.min_sites
        if (is_on_it := masker.identity in cohort.panel) and count < least:
            self._consent.refuse_if([f"counts are summed over {count} sites, and need {least}"])
        return is_on_it

    def leave(self) -> RunFolder:
        if self._masker:
            self._masker.memory.forget_keys()
        return self.folder

    def _send_update(self, request: messages.Train, state: State, model: str) -> Packet:
        run, task, privacy = self.run, request.task, self.run.settings.privacy
        label = Label(step="train", round=task.round)
        if self._masker:
            self._masker.check_ready(label)
        if not (privacy.adds_noise or self._last_trained):
            run.accounts.note_unprotected()
        # A round may be asked for again, and must then begin from the same sums.
        self._last_sums = [each for each in self._last_sums if each[0].round < state.round][-1:]
        update = self._train(request, self._follow_own_rows(state), model)
        self._last_sums.append((replace(state, weights={}), update.sums))
        if self._masker and (cohort := request.cohort) and (scales := request.scales):
            measured = update.measured if cohort.panel else {}
            if not self._check_panel(self._masker, cohort):
                measured = {name: torch.zeros_like(value) for name, value in measured.items()}
            chain = Chain(run.job, state, scales, is_masked=True)
            words = _encode(chain, replace(update, measured=measured))
            # Another scale for each site would weigh one of them far above the rest of the sum.
            terms = digest([self._settings_hash, model, scales.model_dump()])
            self._masker.mask(label, cohort, terms, words)
            tensors = messages.pack(words=words)
        else:
            tensors = messages.pack(**messages.select_tensors(update))
        self._consent.save_progress(round=task.round)
        spent = run.accounts.spent(privacy.delta) if privacy.adds_noise else None
        reply = messages.TrainReply(round=task.round, examples=update.examples, epsilon=spent)
        return Packet(reply.encode(), tensors)

    def _follow_own_rows(self, state: State) -> State:
        """A masked row rests while a site is away, and stays shut if too few sites hold its class.

        What the last round has left as it was comes from this site's own sums, and stays here.
        """
        objective = self.run.job.methods.objective
        last, sums = self._last_sums[0] if self._last_sums else (state, {})
        is_next = last.round < state.round and layout(last.shared) == layout(state.shared)
        if not (self._masker and objective.by_class and is_next):
            return state
        own = objective.merge(dict(state.shared), {k: v.cpu() for k, v in sums.items()})
        shared = {k: v.where(v != last.shared[k], own[k]) for k, v in state.shared.items()}
        return replace(state, shared=shared)

    def _train(self, request: messages.Train, state: State, model_hash: str) -> Update:
        task, rounds, started = request.task, self.run.settings.rounds, time.perf_counter()
        self._log(request.counted)
        if self._advance is None:
            note(f"Training from round {task.round:,} of {rounds:,}.")
            self._advance = self._progress.enter_context(bar("Round", rounds, task.round - 1))

        def train() -> ClientResult:
            (result,) = self._clients.train(self.run.job.place(state), [task])
            return result

        if self.run.settings.privacy.adds_noise:
            result = last_private_update.train_once(self._paid, task, model_hash, train)
        else:
            result = train()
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

    def _evaluate(self, state: State, model: str) -> messages.EvaluateReply:
        shared = None
        if held_out := self.run.run_data.watched:
            self._point = point = self._clients.evaluate(state)
            if self._line and self._line.round == state.round:
                self._line = self._line.changed(**dict(point))
            if self._consent.policy.shares_scores:
                shared = messages.SitePoint(images=len(held_out.images), **point.plain())
        self._found = Label(step="point", round=state.round), model, shared
        return messages.EvaluateReply(round=state.round, point=None if self._masker else shared)

    def _finish(self, request: messages.Finish, state: State, model: str) -> messages.FinishReply:
        run, wanted = self.run, self.run.settings.report.counts
        self._log(request.counted)
        self._progress.close()
        self._paid.unlink(missing_ok=True)
        self._advance, run.state = None, state
        run.save_model()
        note(f"Saved the final model in {self.folder.path}.")
        evaluation, earlier = run.score()
        run.finish(evaluation, earlier, local_baseline.add_baselines(run, evaluation))
        self._consent.save_progress(round=state.round, has_ended=True)
        self._consent.ended = self.folder.path
        reply = messages.FinishReply(round=state.round)
        label = Label(step="score", round=state.round)
        self._found = label, model, None
        if not (evaluation and self._consent.policy.shares_scores):
            return reply
        whole = messages.FinishReply(
            round=state.round,
            score=messages.shareable(evaluation),
            trade=self.folder.trade(),
            losses=self._measure_losses(),
        )
        if not self._masker or wanted is True:
            return whole
        if wanted is False:
            return reply
        self._found = label, model, whole
        return reply.changed(outline=figures.make_outline(evaluation))

    def _measure_losses(self) -> list[float]:
        run, held_out = self.run, self.run.run_data.held_out.get("validation")
        if not (held_out and CLASS_COUNTS in run.state.pooled):
            return []
        counts, is_balanced = run.state.pooled[CLASS_COUNTS].tolist(), run.settings.objective.prior
        population = calibration.assume_population(counts, is_balanced=is_balanced)
        return calibration.measure_losses(
            population, run.job.model, held_out.images, messages.TEMPERATURES
        )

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


def _encode(chain: Chain, update: Update) -> Tensors:
    """Random words where it overflows, which make the round void.

    To say so would show which sites hold a class that the coordinator has broken the model for.
    """
    try:
        return chain.encode(update).sums
    except OutOfRangeError:
        warn("This site's update is absurdly large, so it makes the round void.")
    parts = update.stats, update.sums, update.measured
    stats, sums, measured = ({k: torch.zeros_like(v) for k, v in p.items()} for p in parts)
    blank = replace(update, weights=chain.start, stats=stats, sums=sums, measured=measured)
    words = chain.encode(blank).sums
    primitives.apply_masks(words, [(bytes.fromhex(primitives.new_secret()), True)])
    return words
