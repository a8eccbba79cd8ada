"""The sites as the round loop's clients: it plans their rounds, trains them and scores them."""

from collections.abc import Sequence
from dataclasses import replace

from muskox.config import settings
from muskox.errors import MuskoxError, some
from muskox.events import note
from muskox.federation.coordinator import agreement, pooled_scores, reply_checks
from muskox.federation.coordinator.masked_round import MaskedRounds
from muskox.federation.coordinator.reply_checks import BudgetSpentError, DivergedError
from muskox.federation.coordinator.site_pool import (
    Broadcast,
    ReplanError,
    Replies,
    SitePool,
    majority,
)
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.methods import schedules
from muskox.state import State, Task
from muskox.store.records import Point, RoundRecord
from muskox.training import server_step
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Change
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
        self._reader = reply_checks.ChangeReader(run.job)
        is_masked = run.settings.privacy.secure_aggregation
        self.masked = MaskedRounds(run, sites, self._reader, quorum) if is_masked else None
        self._planned: list[str] = []
        self.left_out: dict[str, str] = {}

    def counted(self, site: str) -> int:
        """The last round that used this site's update."""
        return self._counted.get(site, 0)

    def plan(self, round_: int) -> list[Task]:
        self._planned = self._list_active()
        self._members += [site for site in self._planned if site not in self._members]
        among = settings.replace(self._run.settings, clients=len(self._planned))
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
        if self.masked:
            result, used, faults = self.masked.run_round(state, by_site, self.counted)
        else:
            result, used, faults = self._run_unmasked_round(state, by_site)
        self._save_members()
        self._counted |= dict.fromkeys(used, state.round + 1)
        self._note_left_out(state.round + 1, [site for site in by_site if site not in used], faults)
        return result

    def _run_unmasked_round(
        self, state: State, tasks: dict[str, Task]
    ) -> tuple[RoundResult, list[str], dict[str, str]]:
        """With the sites whose changes it used, and why it dropped the replies of others."""
        chain, held = Chain(self._run.job, state), self._sites.holdings
        broadcast = Broadcast(
            label=f"Round {state.round + 1}",
            sites=lambda: tasks,
            request=lambda site: messages.Train(task=tasks[site], counted=self.counted(site)),
            read=lambda site, packet: self._reader.read(
                packet, chain, tasks[site], held[site].train
            ),
            needed=lambda asked: self._quorum or majority(asked),
            tensors=messages.pack_state(state),
            reply_limit=self._reader.size_limit,
        )
        replies = self._sites.gather(broadcast, lambda replies: self._has_ended(replies, state))
        epsilons = {site: replies.accepted[site][1] for site in tasks if site in replies.accepted}
        changes = (replies.accepted.pop(site)[0] for site in epsilons)  # each is freed once added
        result = server_step.aggregate(self._run.job, state, chain, changes)
        for site, epsilon in epsilons.items():
            if epsilon is not None:
                result.by_client[tasks[site].client][EPSILON] = epsilon
        return result, list(epsilons), {site: str(why) for site, why in replies.faults.items()}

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

        broadcast = Broadcast(
            label=f"Scoring round {state.round}",
            sites=lambda: [site for site in self._planned if site not in self.left_out],
            request=lambda site: messages.Evaluate(round=state.round, counted=self.counted(site)),
            read=read,
            # The same bytes as the next round's, which a site then need not download again.
            tensors=messages.pack_state(replace(state, weights=server_step.model_weights(state))),
        )
        replies = self._sites.gather(
            broadcast,
            lambda replies: not replies.working or replies.seconds >= self._sites.deadline,
        )
        return pooled_scores.pool_points(
            {site: point for site, point in replies.accepted.items() if point}
        )

    def _save_members(self) -> None:
        run, held = self._run, self._sites.holdings
        assert run.record.federation is not None
        known = {site: held[site] for site in self._members if site in held}
        agreed = run.record.federation.changed(holdings=known)
        data = agreement.data_record(agreed, list(self._members))
        run.record = run.record.changed(data=data, federation=agreed)
        run.folder.save_record(run.record)

    def _list_active(self) -> list[str]:
        """The members that are still invited, then the sites that have only now come online."""
        present, online = self._sites.link.sites(), sorted(self._sites.online())
        for site in [s for s in online if s not in self.masked.peers] if self.masked else ():
            online.remove(site)
            self._sites.link.notify(site, "This masked run began without this site, which waits.")
        return [site for site in dict.fromkeys([*self._members, *online]) if site in present]

    def _has_ended(self, replies: Replies[tuple[Change, float | None]], state: State) -> bool:
        if not replies.has_quorum and not replies.working and self._list_active() != self._planned:
            raise ReplanError
        diverged, spent = replies.failed_with(DivergedError), replies.failed_with(BudgetSpentError)
        # One site's NaN is that site's fault. Everybody's is the settings'.
        if len(diverged) == len(replies.asked) >= max(1, min(2, len(self._planned))):
            raise server_step.divergence_error(state, f", at every site: {some(diverged)}")
        if spent and len(replies.asked) - len(spent) < replies.needed:
            ending = f" To end the run here, set rounds={state.round}." * bool(state.round)
            raise MuskoxError(
                f"The privacy budget of {some(spent)} is spent, which leaves no quorum.{ending}"
            )
        return self._sites.is_complete(replies)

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
