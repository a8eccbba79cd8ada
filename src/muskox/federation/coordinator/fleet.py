"""The sites, as the round loop sees them: a backend, a schedule, and the learning curves."""

from collections.abc import Iterator, Mapping, Sequence

from muskox.core import ClientResult, State, Task
from muskox.errors import MuskoxError, some
from muskox.events import note
from muskox.federation.coordinator import agreement, replies, totals
from muskox.federation.coordinator.masked_round import MaskedRounds
from muskox.federation.coordinator.polls import Poll, Question, ReplanError, Sites, majority
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.methods import schedules
from muskox.store.records import Point, RoundRecord
from muskox.training import server_step
from muskox.training.run import TrainingRun
from muskox.training.server_step import Summed


class Fleet:
    def __init__(self, run: TrainingRun, sites: Sites, quorum: int | None) -> None:
        self._run, self._sites, self._quorum = run, sites, quorum
        # A site's position here is its client number. Latecomers are appended.
        self._members = list(run.record.data.sites)
        self._counted = {
            self._members[each.client]: line.round
            for line in run.folder.metrics()
            for each in line.clients
            if self._members[each.client] not in (line.left_out or ())  # as in a void round
        }
        self._reader = replies.UpdateReader(run.job)
        is_masked = run.settings.privacy.secure_aggregation
        self.masked = MaskedRounds(run, sites, self._reader, quorum) if is_masked else None
        self._planned: list[str] = []
        self.left_out: dict[str, str] = {}

    def counted(self, site: str) -> int:
        """The last round that used this site's update."""
        return self._counted.get(site, 0)

    def plan(self, round_: int) -> list[Task]:
        self._planned = self._active()
        self._members += [site for site in self._planned if site not in self._members]
        among = self._run.settings.model_copy(update={"clients": len(self._planned)})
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

    def train(self, state: State, tasks: Sequence[Task]) -> Iterator[ClientResult] | Summed:
        by_site, label = {self._members[t.client]: t for t in tasks}, f"Round {state.round + 1}"
        if self.masked:
            ended = self.masked.carry_out(state, by_site, self.counted)
            used = [] if ended.summed.term is None else ended.survivors
            missing = [site for site in by_site if site not in used]
            self._count(label, state, used, missing, ended.faults)
            return ended.summed

        def read(site: str, packet: Packet) -> ClientResult:
            return self._reader.result(packet, by_site[site], self._sites.holdings[site], state)

        question = Question(
            label=label,
            sites=lambda: by_site,
            order=lambda site: messages.Train(task=by_site[site], counted=self.counted(site)),
            read=read,
            needed=lambda asked: self._quorum or majority(asked),
            tensors=messages.pack(weights=state.weights, shared=state.shared),
            reply_limit=self._reader.size_limit,
        )
        poll = self._sites.gather(question, lambda poll: self._has_ended(poll, state))
        self._count(label, state, list(poll.answers), poll.missing, poll.faults)
        return (poll.answers.pop(site) for site in poll.asked if site in poll.answers)

    def show(self, line: RoundRecord) -> None:
        """Puts a saved round on the status board."""
        rows, board = {self._members[row.client]: row for row in line.clients}, self._sites.board
        if spent := {site: row.epsilon for site, row in rows.items() if row.epsilon is not None}:
            board.change_sites("epsilon", spent)
        board.change_sites("last_round", dict.fromkeys(rows, line.round), round=line.round)

    def watch(self, state: State) -> Point:
        def read(site: str, packet: Packet) -> messages.SitePoint | None:
            watched = replies.header(packet, messages.Watched)
            replies.require_round(watched.round, state.round)
            return watched.point

        question = Question(
            label=f"Scoring round {state.round}",
            sites=lambda: [site for site in self._planned if site not in self.left_out],
            order=lambda site: messages.Watch(round=state.round, counted=self.counted(site)),
            read=read,
            # The same bytes as the next round's, which a site then need not download again.
            tensors=messages.pack(weights=server_step.delivered(state), shared=state.shared),
        )
        poll = self._sites.gather(
            question, lambda poll: not poll.working or poll.seconds >= self._sites.deadline
        )
        return totals.point({site: point for site, point in poll.answers.items() if point})

    def _save_members(self) -> None:
        run, held = self._run, self._sites.holdings
        assert run.record.federation is not None
        known = {site: held[site] for site in self._members if site in held}
        agreed = run.record.federation.changed(holdings=known)
        data = agreement.data_record(agreed, list(self._members))
        run.record = run.record.changed(data=data, federation=agreed)
        run.folder.save_record(run.record)

    def _active(self) -> list[str]:
        """The members that are still invited, then the sites that have only now come online."""
        present = self._sites.link.sites()
        online = sorted(site for site, presence in present.items() if presence.session)
        for site in [s for s in online if s not in self.masked.peers] if self.masked else ():
            online.remove(site)
            self._sites.link.tell(site, "This masked run began without this site, which waits.")
        return [site for site in dict.fromkeys([*self._members, *online]) if site in present]

    def _has_ended(self, poll: Poll[ClientResult], state: State) -> bool:
        if not poll.has_quorum and not poll.working and self._active() != self._planned:
            raise ReplanError
        diverged = [s for s, f in poll.faults.items() if isinstance(f, replies.DivergedError)]
        # One site's NaN is that site's fault. Everybody's is the settings'.
        if len(diverged) == len(poll.asked) >= max(1, min(2, len(self._planned))):
            raise server_step.diverged(state, f", at every site: {some(diverged)}")
        spent = [
            site for site, fault in poll.faults.items() if isinstance(fault, replies.SpentError)
        ]
        if spent and len(poll.asked) - len(spent) < poll.needed:
            ending = f" To end the run here, set rounds={state.round}." * bool(state.round)
            raise MuskoxError(
                f"The privacy budget of {some(spent)} is spent, which leaves no quorum.{ending}"
            )
        return self._sites.in_time(poll)

    def _count(
        self,
        label: str,
        state: State,
        used: list[str],
        missing: list[str],
        faults: Mapping[str, object],
    ) -> None:
        self._save_members()
        self._counted |= dict.fromkeys(used, state.round + 1)
        present, before = self._sites.link.sites(), self.left_out
        self.left_out = {
            site: str(faults.get(site) or ("too slow" if present[site].session else "offline"))
            for site in missing
            if site in present
        }
        news = [
            f"{site} ({reason})"
            for site, reason in self.left_out.items()
            if site not in faults and before.get(site) != reason
        ]
        if news:
            note(f"{label}: going on without {some(news, 12)}.")
