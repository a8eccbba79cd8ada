"""The sites as the round loop's clients: it plans their rounds, trains them and scores them."""

from collections.abc import Sequence
from dataclasses import replace

from muskox.config import settings
from muskox.errors import MuskoxError, some
from muskox.events import note
from muskox.federation.coordinator import agreement, pooled_scores, reply_checks
from muskox.federation.coordinator.masked_rounds import MaskedRounds
from muskox.federation.coordinator.masked_sums import MaskedSums
from muskox.federation.coordinator.rounds import PlainRounds, Rounds
from muskox.federation.coordinator.site_pool import Broadcast, SitePool
from muskox.federation.protocol import figures, messages
from muskox.methods import schedules
from muskox.privacy.secure_aggregation.rules import Founders, Label
from muskox.state import State, Task
from muskox.store.records import Point, RoundRecord
from muskox.training import server_step
from muskox.training.codecs.change import VoidError
from muskox.training.codecs.fixed_point import from_words, to_words
from muskox.training.run import TrainingRun
from muskox.training.server_step import EPSILON, RoundResult


class RemoteClients:
    def __init__(self, run: TrainingRun, sites: SitePool, quorum: int | None) -> None:
        self.run, self.sites, self.quorum = run, sites, quorum
        # A site's position here is its client number. Latecomers are appended.
        self._members = list(run.record.data.sites)
        self.counted = {  # the last round that used each site's update
            self._members[each.client]: line.round
            for line in run.folder.metrics()
            for each in line.clients
            if self._members[each.client] not in (line.left_out or ())  # as in a void round
        }
        self.sums: MaskedSums | None = None
        self.rounds: Rounds
        if (agreed := run.record.federation) and agreed.peers:
            founders = Founders(agreed.run, [*agreed.peers.values()], run.settings.privacy)
            panels = dict(agreed.panels or {})
            self.sums = MaskedSums(sites, agreed.peers, founders, panels, self._save)
            self.rounds = MaskedRounds(run, self.sums, quorum)
        else:
            self.rounds = PlainRounds(run.job, sites, quorum)
        self._has_gap = False  # in the learning curves
        self.left_out: dict[str, str] = {}

    def name(self, client: int) -> str:
        return self._members[client]

    def plan(self, round_: int) -> list[Task]:
        self._members += sorted(self.sites.online().difference(self._members))
        self._save()
        invited = self.sites.link.sites()
        planned = [site for site in self._members if site in invited]
        self.rounds.planned = {*planned}
        among = settings.replace(self.run.settings, clients=len(planned))
        if sums := self.sums:
            if (left := len(sums.peers.keys() & planned)) < (needed := sums.founders.needed):
                raise MuskoxError(
                    f"A masked sum of this run needs {needed} of the sites that began it, and only "
                    f"{left} are still invited. Run this command again to go on with the others."
                )
            drawn = {planned[task.client] for task in schedules.plan(among, round_)}
            if len(drawn & sums.peers.keys()) < needed:  # as when latecomers were drawn
                everyone = settings.replace(among.schedule, sampled="all")
                among = settings.replace(among, schedule=everyone)
        return [
            schedules.task(
                among,
                round_,
                self._members.index(planned[task.client]),
                is_attacked=task.adversarial_ratio > 0,
                corrupted=task.corrupted,
            )
            for task in schedules.plan(among, round_)
        ]

    def run_round(self, state: State, tasks: Sequence[Task]) -> RoundResult:
        by_site = {self._members[task.client]: task for task in tasks}
        result, replies = self.rounds.run(state, by_site, self.counted)
        for site, reply in replies.items():
            attacked = {"attacked": by_site.get(site, tasks[0]).adversarial_ratio}
            own = result.by_client.setdefault(self._members.index(site), attacked)
            own |= {} if reply.epsilon is None else {EPSILON: reply.epsilon}
        reasons = {site: str(fault) for site, fault in self.sites.faults.items()}
        reasons |= dict.fromkeys(replies or by_site, "the round is void") if result.void else {}
        used = [] if result.void else [*replies]
        self._save()
        self.counted |= dict.fromkeys(used, state.round + 1)
        self._note_left_out(state.round + 1, [s for s in by_site if s not in used], reasons)
        return result

    def show_status(self, line: RoundRecord) -> None:
        """Puts a saved round on the status board."""
        rows, board = {self._members[row.client]: row for row in line.clients}, self.sites.board
        if spent := {site: row.epsilon for site, row in rows.items() if row.epsilon is not None}:
            board.change_sites("epsilon", spent)
        board.change_sites("last_round", dict.fromkeys(rows, line.round), round=line.round)

    def evaluate(self, state: State) -> Point:
        # The same bytes as the next round's, which a site then need not download again. A masked
        # run's sites accept no other, so they score the round's weights and not their average.
        scored = state if self.sums else replace(state, weights=server_step.model_weights(state))
        round_, deadline = state.round, self.sites.deadline
        scoring = Broadcast(
            label=f"Scoring round {round_}",
            sites=lambda: sorted(self.rounds.planned - self.left_out.keys()),
            request=lambda site: messages.Evaluate(round=round_, counted=self.counted.get(site, 0)),
            read=lambda _, reply: reply_checks.read_of_round(reply, messages.EvaluateReply, round_),
            tensors=self.rounds.sender.pack(scored),
        )
        replies = self.sites.gather(scoring, lambda so: not so.working or so.seconds >= deadline)
        if not (self.sums and replies):
            return pooled_scores.pool_points({s: r.point for s, r in replies.items() if r.point})
        like = figures.count_point(None)
        try:
            label = Label(step="point", round=round_)
            total = self.sums.add_up(label, replies, {"wide": to_words(like)})
            point, self._has_gap = figures.read_point(from_words(total["wide"], like)), False
        except VoidError as cause:
            if not self._has_gap:
                note(f"The learning curves have a gap from round {round_}, because {cause}.")
            self._has_gap = True
            return Point()
        return Point(on=point.on, clean=point.clean, pgd=point.pgd)

    def _save(self) -> None:
        run, held = self.run, self.sites.holdings
        assert run.record.federation is not None
        agreed = run.record.federation.changed(
            holdings={site: held[site] for site in self._members if site in held},
            panels=dict(self.sums.panels) or None if self.sums else None,
        )
        data = agreement.data_record(agreed, [*self._members])
        if (record := run.record.changed(data=data, federation=agreed)) != run.record:
            run.record = record
            run.folder.save_record(record)

    def _note_left_out(self, round_: int, missing: list[str], faults: dict[str, str]) -> None:
        present, before = self.sites.link.sites(), self.left_out
        self.left_out = {
            site: faults.get(site) or ("too slow" if present[site].session else "offline")
            for site in missing
            if site in present
        }
        changed = {s: why for s, why in self.left_out.items() if before.get(s) != why}
        if news := [f"{site} ({why})" for site, why in changed.items() if site not in faults]:
            note(f"Round {round_}: going on without {some(news, 12)}.")
