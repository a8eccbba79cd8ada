"""After the last round: every site gets the model and scores it, and the results are written."""

import time
from dataclasses import replace
from functools import cache

from muskox import plugin_loader
from muskox.config import names
from muskox.documents import digest
from muskox.errors import some
from muskox.evaluation.runs import scorer
from muskox.events import note, warn
from muskox.federation.coordinator import pooled_scores, reply_checks
from muskox.federation.coordinator.masked_sums import MaskedSums
from muskox.federation.coordinator.remote_clients import RemoteClients
from muskox.federation.coordinator.site_pool import GRACE_SECONDS, Broadcast, majority
from muskox.federation.protocol import figures, messages
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation.rules import Label
from muskox.store.evaluations import SUMMED, Evaluation, SiteScores
from muskox.store.records import Summary
from muskox.store.trade_curves import TradeCounts, TradeCurves
from muskox.training import calibration, server_step
from muskox.training.codecs.change import VoidError
from muskox.training.codecs.fixed_point import from_words, to_words

_MOMENT_SECONDS = 3


class Delivery:
    def __init__(self, clients: RemoteClients) -> None:
        """Who has the model is on disk, because a site leaves for good once it is dismissed."""
        self._clients, self._sites, self._run = clients, clients.sites, (run := clients.run)
        settings, options = run.record.scored_settings, run.settings.evaluation
        plugins = (name for name in options.attacks if names.is_plugin(names.SCORING, name))
        asked = digest([settings.rounds, options.asked() | plugin_loader.hash_sources(plugins)])
        # These follow `attack`, which may change on a resume where the method ignores it.
        self._sizes = scorer.choose_threat(settings).eps, scorer.choose_stride(settings)
        kept = run.folder.site_scores()
        is_current = kept and kept.asked == asked and kept.sizes in (None, self._sizes)
        fresh = SiteScores(asked=asked, sizes=self._sizes, sites={}, is_sum_due=bool(clients.sums))
        self._kept = kept if kept and is_current else fresh
        self._outlines: list[Evaluation] = []
        self._score_own_images = cache(run.score)
        self._has_new_score = self._has_written = False
        self._last_reply = time.monotonic()

    def deliver(self) -> Summary:
        state, sites, summed = self._run.state, self._sites, set[str]()
        final = replace(state, weights=server_step.model_weights(state), shared={})
        counted = self._clients.counted
        broadcast = Broadcast(
            label="The final model",
            sites=lambda: sorted({*self._undelivered(), *sites.online()} - summed),
            request=lambda site: messages.Finish(round=state.round, counted=counted.get(site, 0)),
            read=self._read_score,
            tensors=self._clients.rounds.sender.pack(final),
        )
        if self._undelivered():
            note("Sending the final model to the sites, which score it on their held-out images.")
        if (sums := self._clients.sums) and self._kept.is_sum_due:
            summed |= self._add_up_scores(sums, broadcast)
        sites.gather(broadcast, self._has_ended)
        if undelivered := self._undelivered():
            note(
                f"The final model has not reached {some(undelivered)}. To deliver it, run this "
                "command again while `join` runs there."
            )
        states = dict.fromkeys(self._kept.sites.keys() - {SUMMED}, "has the final model")
        sites.board.change_sites("state", states, stage="Finished")
        return self._write_results()

    def _undelivered(self) -> list[str]:
        return [site for site in self._sites.link.sites() if site not in self._kept.sites]

    def _add_up_scores(self, sums: MaskedSums, finish: Broadcast[None]) -> set[str]:
        """Sites add theirs to one sum only, so none may leave before it. Gives those that have."""
        sites, run, needed = self._sites, self._run, sums.founders.needed

        def until(replies: Broadcast[None]) -> bool:
            is_over = not replies.missing or (replies.has_quorum and not replies.returning)
            return (is_over or replies.seconds >= sites.deadline) and not replies.working

        asking = replace(finish, sites=sites.link.sites, founders=(sums.peers, needed))
        there, label = {*sites.gather(asking, until)}, Label(step="score", round=run.state.round)
        try:
            if self._outlines:
                outline = pooled_scores.pool(self._outlines)
                like = figures.count_score(None, outline, run.job.model.classes)
                total = sums.add_up(label, there, {"wide": to_words(like)}, outline=outline)
                counts = from_words(total["wide"], like)
                self._keep(SUMMED, figures.read_score(counts, outline, label.round, self._sizes[0]))
        except (VoidError, reply_checks.BadReplyError) as cause:
            warn(f"There is no sum of the sites' scores, because {cause}. Each site has its own.")
        self._kept = self._kept.changed(is_sum_due=False)
        run.folder.save_site_scores(self._kept)
        for site in there:
            sites.dismiss(site)
        self._last_reply = time.monotonic()  # the sum may have used up their time to hear that
        return there

    def _read_score(self, site: str, packet: Packet) -> None:
        reply = reply_checks.read_of_round(packet, messages.FinishReply, self._run.state.round)
        self._keep(site, reply)
        self._outlines += [reply.outline] if reply.outline else []
        note(f"{site} has the final model.")
        if not self._kept.is_sum_due:
            self._sites.dismiss(site)
        self._has_new_score, self._last_reply = True, time.monotonic()

    def _keep(self, site: str, reply: messages.FinishReply) -> None:
        reply_checks.require_sound_tallies(reply.score, len(self._run.record.classes))
        kept, has_losses = self._kept, len(reply.losses) == len(messages.TEMPERATURES)
        self._kept = kept.changed(
            sites=kept.sites | {site: reply.score},
            trades=kept.trades | ({site: reply.trade} if reply.trade else {}),
            losses=kept.losses | ({site: reply.losses} if has_losses else {}),
        )
        self._run.folder.save_site_scores(self._kept)

    def _has_ended(self, replies: Broadcast[None]) -> bool:
        invited, undelivered = len(self._sites.link.sites()), self._undelivered()
        needed = min(invited, self._clients.quorum or majority(invited))
        if len(self._kept.sites.keys() - {SUMMED}) < needed:
            return False
        is_late = replies.seconds >= self._sites.deadline
        if undelivered and not self._has_written and (is_late or not replies.working):
            self._has_written = True
            self._write_results()
            note(
                f"The results so far are in {self._run.folder.report}. Waiting to give the model "
                f"to {some(undelivered)}; Ctrl-C stops that, and loses nothing."
            )
        # A suite can take hours, so a site that is at work has no deadline.
        if replies.working or (undelivered and not is_late):
            return False
        quiet_for = time.monotonic() - self._last_reply
        if self._sites.online():  # a site that never hears that it may leave waits for ever
            return quiet_for >= GRACE_SECONDS
        # Sites take a moment to find a coordinator that has restarted.
        return self._has_new_score or quiet_for >= _MOMENT_SECONDS

    def _write_results(self) -> Summary:
        run, classes = self._run, self._run.record.classes
        own, earlier = self._score_own_images()
        scores = dict(sorted(self._kept.sites.items()))
        pooled = pooled_scores.pool_evaluations(scores, run.record.scored_settings, classes)
        rows = pooled.clean_figures.classes if pooled and pooled.clean_figures else []
        counts = {row.name: row.images for row in rows}
        losses = [*map(sum, zip(*self._kept.losses.values(), strict=True))]
        if counts or losses:
            chosen = calibration.choose_temperature(losses, messages.TEMPERATURES) if losses else 1
            run.save_model([counts.get(name, 0) for name in classes], chosen)
        if pooled:
            lowered = scorer.warn_if_lowered(run.record)
            pooled = pooled.changed(warnings=[*pooled.warnings, *lowered])
        if trades := self._kept.trades.values():
            validation = TradeCounts.add_up(each.validation for each in trades)
            test, eps = TradeCounts.add_up(each.test for each in trades), self._sizes[0]
            curves = TradeCurves(rounds=run.state.round, eps=eps, validation=validation, test=test)
            run.folder.save_trade(curves)
        every = [*run.record.data.sites, *self._sites.link.sites(), *scores]
        tested = {site for site, each in self._sites.holdings.items() if each.test}
        by_site = pooled_scores.site_rows(every, scores, classes, tested)
        return run.finish(own or pooled, earlier, by_site)
