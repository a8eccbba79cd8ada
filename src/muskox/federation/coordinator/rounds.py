"""A round of training at the sites. `masked_rounds.py` has the kind whose updates are masked."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from muskox.errors import MuskoxError, some
from muskox.federation.coordinator.reply_checks import UpdateReader
from muskox.federation.coordinator.site_pool import Broadcast, SitePool, majority
from muskox.federation.protocol import downloads, messages
from muskox.federation.transport.interface import Packet
from muskox.state import State, Task, Update
from muskox.training import server_step
from muskox.training.codecs import clip
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Scales, VoidError
from muskox.training.job import Job
from muskox.training.server_step import RoundResult

_MOST_FAILED = 4  # attempts in a row, that sites answered wrongly


class ReplanError(Exception):
    """The round cannot reach its quorum as planned, and is to begin again."""


class Rounds(ABC):
    def __init__(self, job: Job, sites: SitePool, quorum: int | None) -> None:
        self._job, self._sites, self._quorum, self._failed = job, sites, quorum, 0
        self._reader, self.sender = UpdateReader(job), downloads.Sender()
        self.planned: set[str] = set()  # the sites that the round's tasks were drawn from

    def run(
        self, state: State, tasks: Mapping[str, Task], counted: Mapping[str, int]
    ) -> tuple[RoundResult, dict[str, messages.TrainReply]]:
        self._state, self._tasks, self._sites.faults = state, tasks, {}
        self._replies: dict[str, messages.TrainReply] = {}
        training = Broadcast(
            label=f"Round {state.round + 1}",
            sites=lambda: tasks,
            request=lambda site: messages.Train(task=tasks[site], counted=counted.get(site, 0)),
            read=self._read,
            quorum=lambda _: self._quorum or 0,
            stalled=self._check_stall,
            tensors=self.sender.pack(state),
        )
        try:
            result = self._train(training)
        except VoidError as cause:
            return server_step.skip(state, str(cause)), {}
        self._failed = 0
        self.sender.follow(state, result.steps)
        return result, self._replies

    @abstractmethod
    def _train(self, training: Broadcast[Any]) -> RoundResult:
        """It leaves the replies that were used in `_replies`."""

    def _read(self, site: str, packet: Packet) -> None:
        examples = self._sites.holdings[site].train
        self._replies[site] = self._reader.read_header(packet, self._tasks[site], examples)

    def _make_chain(self, sites: Iterable[str]) -> Chain:
        held = self._sites.holdings
        most = clip.limit_examples(self._job, [held[site].train for site in sites if site in held])
        return Chain(self._job, self._state, Scales(most_examples=most))

    def _check_stall(self, stage: Broadcast[Any]) -> None:
        state, online = self._state, self._sites.online()
        if (self.planned | online) & self._sites.link.sites().keys() != self.planned:
            raise ReplanError
        diverged, spent = stage.failed_with("diverged"), stage.failed_with("budget")
        # One site's NaN is that site's fault. Everybody's is the settings'.
        if len(diverged) == len(stage.asked) >= max(1, min(2, len(self.planned))):
            raise server_step.divergence_error(state, f", at every site: {some(diverged)}")
        if spent and not stage.are_enough({*stage.asked} - {*spent}):
            ending = f" To end the run here, set rounds={state.round}." * bool(state.round)
            raise MuskoxError(
                f"The privacy budget of {some(spent)} is spent, which leaves no quorum.{ending}"
            )
        if stage.failed_with("signed") and stage.is_hopeless:
            raise VoidError("the sites have signed for a sum of it that is no longer here")
        if stage.faults and stage.is_hopeless:
            raise self._fail(stage.faults)
        if online & self._tasks.keys() - {*stage.asked}:  # it missed an earlier stage
            raise ReplanError

    def _fail(self, faults: Mapping[str, Exception]) -> Exception:
        self._failed += bool(faults)
        if self._failed < _MOST_FAILED:
            return ReplanError()
        reasons = some([f"{site}: {fault}" for site, fault in faults.items()], 3)
        return MuskoxError(
            f"Round {self._state.round + 1}: too few sites can take part ({reasons}). The last "
            "checkpoint is kept. Put that right, or revoke the site, and run this command again."
        )


class PlainRounds(Rounds):
    def _train(self, training: Broadcast[Any]) -> RoundResult:
        def read(site: str, packet: Packet) -> Update:
            self._read(site, packet)
            examples = self._replies[site].examples
            return self._reader.read(packet, self._state, self._tasks[site], examples)

        reading = replace(training, read=read, reply_limit=self._reader.limit_size(self._state))
        reading.quorum = lambda asked: self._quorum or majority(asked)
        self._sites.gather(reading)
        self._replies = {s: self._replies[s] for s in self._tasks if s in reading.accepted}
        chain = self._make_chain(self.planned)
        changes = (chain.encode(reading.accepted.pop(site)) for site in self._replies)  # and freed
        return server_step.aggregate(self._job, self._state, chain, changes)
