"""The sites as the round loop's clients: it plans their rounds, trains them and scores them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from muskox.config import settings
from muskox.errors import MuskoxError, some
from muskox.events import note
from muskox.federation.coordinator import agreement, pooled_scores, reply_checks
from muskox.federation.coordinator.masked_round import MaskedRounds
from muskox.federation.coordinator.masked_sums import MaskedSums
from muskox.federation.coordinator.reply_checks import BudgetSpentError, DivergedError
from muskox.federation.coordinator.site_pool import (
    Broadcast,
    ReplanError,
    Replies,
    SitePool,
    majority,
)
from muskox.federation.protocol import figures, messages
from muskox.federation.transport.interface import Packet
from muskox.methods import schedules
from muskox.privacy.secure_aggregation.masker import Label
from muskox.state import State, Task, Update
from muskox.store.records import Point, RoundRecord
from muskox.training import server_step
from muskox.training.codecs import clip
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import VoidError
from muskox.training.codecs.fixed_point import from_words, to_words
from muskox.training.run import TrainingRun
from muskox.training.server_step import EPSILON, RoundResult


class RemoteClients:
    def __init__(self, run: TrainingRun, sites: SitePool, quorum: int | None) -> None:
        self._run, self._sites, self._quorum = run, sites, quorum
        # A site's position here is its client number. Latecomers are appended.
        self._members = list(run.record.data.sites)
        self._counted = {
            self._members[each.client]: line.round
            for line in run.folder.metrics()
            for each in line.clients
            if self._members[each.client] not in (line.left_out or ())  # as in a void round
        }
        self._reader = reader = reply_checks.UpdateReader(run.job)
        self.sums: MaskedSums | None = None
        self.masked: MaskedRounds | None = None
        if (agreed := run.record.federation) and agreed.peers:
            least, panels = run.settings.privacy.min_sites, agreed.panels or {}
            self.sums = MaskedSums(
                sites, agreed.run, agreed.peers, least, panels, lambda new: self._save(panels=new)
            )
            self.masked = MaskedRounds(run, sites, self.sums, reader, quorum or 0)
        self._planned: list[str] = []
        self._has_gap = False  # in the learning curves
        self.left_out: dict[str, str] = {}

    def name(self, client: int) -> str:
        return self._members[client]

    def counted(self, site: str) -> int:
        """The last round that used this site's update."""
        return self._counted.get(site, 0)

    def plan(self, round_: int) -> list[Task]:
        self._planned = self._list_active()
        self._members += [site for site in self._planned if site not in self._members]
        self._save()
        among = settings.replace(self._run.settings, clients=len(self._planned))
        if sums := self.sums:
            needed = sums.founders.needed
            if (left := len(sums.peers.keys() & self._planned)) < needed:
                raise MuskoxError(
                    f"A masked sum of this run needs {needed} of the sites that began it, and only "
                    f"{left} are still invited. Run this command again to go on with the others."
                )
            drawn = {self._planned[task.client] for task in schedules.plan(among, round_)}
            if len(drawn & sums.peers.keys()) < needed:  # as when latecomers were drawn
                among = settings.replace(
                    among, schedule=settings.replace(among.schedule, sampled="all")
                )
        return [
            schedules.task(
                among,
                round_,
                self._members.index(self._planned[task.client]),
                is_attacked=task.adversarial_ratio > 0,
                corrupted=task.corrupted,
            )
            for task in schedules.plan(among, round_)
        ]

    def run_round(self, state: State, tasks: Sequence[Task]) -> RoundResult:
        by_site = {self._members[task.client]: task for task in tasks}
        if self.masked and self.sums:
            result, replies = self.masked.run_round(
                state, by_site, self.counted, lambda replies: self._check_stall(replies, state)
            )
            faults = self.sums.faults
        else:
            result, replies, faults = self._run_unmasked_round(state, by_site)
        for site, reply in replies.items():
            task = by_site.get(site) or replace(tasks[0], client=self._members.index(site))
            own = result.by_client.setdefault(task.client, {"attacked": task.adversarial_ratio})
            own |= {} if reply.epsilon is None else {EPSILON: reply.epsilon}
        reasons = {site: str(fault) for site, fault in faults.items()}
        reasons |= dict.fromkeys(replies or by_site, "the round is void") if result.void else {}
        used = [] if result.void else [*replies]
        self._save()
        self._counted |= dict.fromkeys(used, state.round + 1)
        self._note_left_out(
            state.round + 1, [site for site in by_site if site not in used], reasons
        )
        return result

    def _run_unmasked_round(
        self, state: State, tasks: dict[str, Task]
    ) -> tuple[RoundResult, dict[str, messages.TrainReply], dict[str, reply_checks.BadReplyError]]:
        job, held, reader = self._run.job, self._sites.holdings, self._reader

        def read(site: str, packet: Packet) -> tuple[messages.TrainReply, Update]:
            reply = reader.read_header(packet, tasks[site], held[site].train)
            return reply, reader.read(packet, state, tasks[site], reply.examples)

        def until(replies: Replies[Any]) -> bool:
            if not (replies.has_quorum or replies.working):
                self._check_stall(replies, state)
            return self._sites.is_complete(replies)

        broadcast = Broadcast(
            label=f"Round {state.round + 1}",
            sites=lambda: tasks,
            request=lambda site: messages.Train(task=tasks[site], counted=self.counted(site)),
            read=read,
            needed=lambda asked: self._quorum or majority(asked),
            tensors=messages.pack_state(state),
            reply_limit=reader.limit_size(state),
        )
        found = self._sites.gather(broadcast, until)
        replies = {site: found.accepted[site][0] for site in tasks if site in found.accepted}
        sizes = [held[site].train for site in self._planned if site in held]
        chain = Chain(job, state, clip.limit_examples(job, sizes))
        changes = (
            chain.encode(found.accepted.pop(site)[1]) for site in replies
        )  # each is then freed
        return server_step.aggregate(job, state, chain, changes), replies, found.faults

    def show_status(self, line: RoundRecord) -> None:
        """Puts a saved round on the status board."""
        rows, board = {self._members[row.client]: row for row in line.clients}, self._sites.board
        if spent := {site: row.epsilon for site, row in rows.items() if row.epsilon is not None}:
            board.change_sites("epsilon", spent)
        board.change_sites("last_round", dict.fromkeys(rows, line.round), round=line.round)

    def evaluate(self, state: State) -> Point:
        def read(site: str, packet: Packet) -> messages.SitePoint | None:
            reply = reply_checks.read_header(packet, messages.EvaluateReply)
            reply_checks.require_round(reply.round, state.round)
            return reply.point

        # The same bytes as the next round's, which a site then need not download again. A masked
        # run's sites accept no other, so they score the round's weights and not their average.
        scored = state if self.sums else replace(state, weights=server_step.model_weights(state))
        broadcast = Broadcast(
            label=f"Scoring round {state.round}",
            sites=lambda: [site for site in self._planned if site not in self.left_out],
            request=lambda site: messages.Evaluate(round=state.round, counted=self.counted(site)),
            read=read,
            tensors=messages.pack_state(scored),
        )
        points = self._sites.gather(
            broadcast,
            lambda replies: not replies.working or replies.seconds >= self._sites.deadline,
        ).accepted
        if self.sums:
            return self._add_up_points(self.sums, state.round, [*points]) if points else Point()
        return pooled_scores.pool_points({site: each for site, each in points.items() if each})

    def _add_up_points(self, sums: MaskedSums, round_: int, sites: list[str]) -> Point:
        like = figures.to_counts(None, None, self._run.job)
        try:
            total = sums.add_up(Label(step="point", round=round_), sites, {"wide": to_words(like)})
            point, self._has_gap = figures.read_point(from_words(total["wide"], like)), False
        except VoidError as cause:
            if not self._has_gap:
                note(f"The learning curves have a gap from round {round_}, because {cause}.")
            self._has_gap = True
            return Point()
        return Point(on=point.on, clean=point.clean, pgd=point.pgd)

    def _save(self, **changes: Any) -> None:
        run, held = self._run, self._sites.holdings
        assert run.record.federation is not None
        known = {site: held[site] for site in self._members if site in held}
        agreed = run.record.federation.changed(holdings=known, **changes)
        record = run.record.changed(
            data=agreement.data_record(agreed, [*self._members]), federation=agreed
        )
        if record != run.record:
            run.record = record
            run.folder.save_record(record)

    def _list_active(self) -> list[str]:
        """The members that are still invited, then the sites that have only now come online."""
        present, online = self._sites.link.sites(), sorted(self._sites.online())
        return [site for site in dict.fromkeys([*self._members, *online]) if site in present]

    def _check_stall(self, replies: Replies[Any], state: State) -> None:
        if self._list_active() != self._planned:
            raise ReplanError
        diverged, spent = replies.failed_with(DivergedError), replies.failed_with(BudgetSpentError)
        # One site's NaN is that site's fault. Everybody's is the settings'.
        if len(diverged) == len(replies.asked) >= max(1, min(2, len(self._planned))):
            raise server_step.divergence_error(state, f", at every site: {some(diverged)}")
        if spent and not replies.are_enough({*replies.asked} - {*spent}):
            ending = f" To end the run here, set rounds={state.round}." * bool(state.round)
            raise MuskoxError(
                f"The privacy budget of {some(spent)} is spent, which leaves no quorum.{ending}"
            )

    def _note_left_out(self, round_: int, missing: list[str], faults: dict[str, str]) -> None:
        present, before = self._sites.link.sites(), self.left_out
        self.left_out = {
            site: faults.get(site) or ("too slow" if present[site].session else "offline")
            for site in missing
            if site in present
        }
        news = [
            f"{site} ({reason})"
            for site, reason in self.left_out.items()
            if site not in faults and before.get(site) != reason
        ]
        if news:
            note(f"Round {round_}: going on without {some(news, 12)}.")
