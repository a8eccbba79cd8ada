"""A round of training at the sites, masked or not.

A masked sum is saved before any site confirms it, so after a kill the same attempt is finished. A
site signs for one sum of a round, so one that cannot be read makes the round void.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from muskox.errors import MuskoxError, some
from muskox.events import note, warn
from muskox.federation.coordinator.masked_sums import MaskedSum, MaskedSums, PanelLostError
from muskox.federation.coordinator.reply_checks import UpdateReader
from muskox.federation.coordinator.site_pool import Broadcast, SitePool, majority
from muskox.federation.protocol import downloads, messages
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation.rules import Label
from muskox.state import State, Task, Tensors, Update
from muskox.store import tensor_files
from muskox.training import measurements, server_step
from muskox.training.codecs import clip
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Change, Scales, VoidError
from muskox.training.run import TrainingRun
from muskox.training.server_step import RoundResult

SAVED_SUM = "masked-round.safetensors"
_MOST_FAILED = 4  # attempts in a row, that sites answered wrongly


class ReplanError(Exception):
    """The round cannot reach its quorum as planned, and is to begin again."""


class _SavedSum(MaskedSum):
    scales: Scales
    replies: dict[str, messages.TrainReply]


class TrainingRounds:
    def __init__(
        self, run: TrainingRun, sites: SitePool, sums: MaskedSums | None, quorum: int | None
    ) -> None:
        self._job, self._sites, self._sums, self._quorum = run.job, sites, sums, quorum
        self._reader, self._path = UpdateReader(run.job), run.folder.path / SAVED_SUM
        self._failed, self._has_warned = 0, False
        self.planned: set[str] = set()  # the sites that the round's tasks were drawn from
        self.sender = downloads.Sender()

    def run(
        self, state: State, tasks: Mapping[str, Task], counted: Mapping[str, int]
    ) -> tuple[RoundResult, dict[str, messages.TrainReply]]:
        self._state, self._tasks, self._sites.faults = state, tasks, {}
        self._replies: dict[str, messages.TrainReply] = {}
        self._scales: Scales | None = None
        training = Broadcast(
            label=f"Round {state.round + 1}",
            sites=lambda: tasks,
            request=lambda site: messages.Train(
                task=tasks[site], counted=counted.get(site, 0), scales=self._scales
            ),
            read=self._read_header,
            quorum=lambda asked: self._quorum or (0 if self._sums else majority(asked)),
            stalled=self._check_stall,
            tensors=self.sender.pack(state),
        )
        try:
            chain, changes = self._sum(training, self._sums) if self._sums else self._list(training)
        except PanelLostError:
            raise self._fail(self._sites.faults) from None
        except VoidError as cause:
            return server_step.skip(state, str(cause)), {}
        result = server_step.aggregate(self._job, state, chain, changes)
        self._failed = 0
        self.sender.follow(state, result.steps)
        if self._sums:  # its one change stands for each site's
            result = replace(result, by_client={}, bytes_up=result.bytes_up * len(self._replies))
        return result, self._replies

    def _read_header(self, site: str, packet: Packet) -> None:
        examples = self._sites.holdings[site].train
        self._replies[site] = self._reader.read_header(packet, self._tasks[site], examples)

    def _list(self, training: Broadcast[None]) -> tuple[Chain, Iterable[Change]]:
        def read(site: str, packet: Packet) -> Update:
            training.read(site, packet)
            examples = self._replies[site].examples
            return self._reader.read(packet, self._state, self._tasks[site], examples)

        reading: Broadcast[Any] = replace(
            training, reply_limit=self._reader.limit_size(self._state)
        )
        reading.read = read
        self._sites.gather(reading)
        self._replies = {s: self._replies[s] for s in self._tasks if s in reading.accepted}
        chain = self._make_chain(self.planned)
        return chain, (chain.encode(reading.accepted.pop(s)) for s in self._replies)  # and freed

    def _sum(self, training: Broadcast[None], sums: MaskedSums) -> tuple[Chain, Iterable[Change]]:
        job, state, saved = self._job, self._state, None
        label, like = Label(step="train", round=state.round + 1), self._reader.expect(state, 1)

        def make_zeros(cohort: list[str], panel: list[str]) -> Tensors:
            sizes = [self._sites.holdings[site].train for site in cohort]
            self._scales = self._scales or self._make_chain(cohort).plan(like, sizes)
            self._chain = Chain(job, state, self._scales, is_masked=True)
            blank = replace(
                like, weights=self._chain.start, measured=like.measured if panel else {}
            )
            return {name: each.zero_() for name, each in self._chain.encode(blank).sums.items()}

        if self._path.exists() and tensor_files.read_header(self._path, _SavedSum).label == label:
            words, saved = tensor_files.read(self._path, _SavedSum)
        if saved and saved.founders == sums.founders.hash:
            note(f"Round {label.round}: unmasking the sum that was saved before the restart.")
            self._scales = saved.scales
            make_zeros([], saved.panel)  # so that the chain knows its shapes
        else:
            has_counts = bool(job.methods.objective.by_class or measurements.list_zeros(job, state))
            words, summed = sums.collect(label, training, make_zeros, has_counts=has_counts)
            if has_counts and not (summed.panel or self._has_warned):
                self._has_warned = True
                warn(
                    f"Round {label.round} has no sums by class, so it does not check the model. A "
                    "site that earlier counts were summed over is away, or too few have any."
                )
            replies = {site: self._replies[site] for site in summed.survivors}
            assert self._scales is not None
            saved = _SavedSum(**dict(summed), scales=self._scales, replies=replies)
            tensor_files.write(self._path, words, saved)
        waiting = replace(training, quorum=lambda _: 0, stalled=self._wait_to_unmask(sums))
        self._replies, words = saved.replies, sums.unmask(words, saved, waiting)
        sizes = [each.examples for each in saved.replies.values()]
        total = Change(start=self._chain.start, examples=sum(sizes), sums=words, clients=len(sizes))
        return self._chain, [total]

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

    def _wait_to_unmask(self, sums: MaskedSums) -> Callable[[Broadcast[Any]], None]:
        def wait(stage: Broadcast[Any]) -> None:
            """For the same sites, unless others could go on without them."""
            is_late = stage.seconds >= self._sites.deadline and not stage.returning
            are_others = len(self._sites.online() & sums.peers.keys()) >= sums.founders.needed
            if stage.is_hopeless or (is_late and are_others):
                raise VoidError("too few of the sites in its sum are left to unmask it")

        return wait

    def _fail(self, faults: Mapping[str, Exception]) -> Exception:
        self._failed += bool(faults)
        if self._failed < _MOST_FAILED:
            return ReplanError()
        reasons = some([f"{site}: {fault}" for site, fault in faults.items()], 3)
        return MuskoxError(
            f"Round {self._state.round + 1}: too few sites can take part ({reasons}). The last "
            "checkpoint is kept. Put that right, or revoke the site, and run this command again."
        )
