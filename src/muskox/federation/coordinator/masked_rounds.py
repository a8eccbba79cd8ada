"""A round of training whose updates are masked.

Its sum is saved before any site confirms it, so after a kill the same attempt is finished. A site
signs for one sum of a round, so one that cannot be read makes the round void.
"""

from dataclasses import replace
from typing import Any

from muskox.events import note, warn
from muskox.federation.coordinator.masked_sums import MaskedSum, MaskedSums, PanelLostError
from muskox.federation.coordinator.rounds import Rounds
from muskox.federation.coordinator.site_pool import Broadcast
from muskox.federation.protocol import messages
from muskox.privacy.secure_aggregation.rules import Label
from muskox.state import Tensors
from muskox.store import tensor_files
from muskox.training import measurements, server_step
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Change, Scales, VoidError
from muskox.training.run import TrainingRun
from muskox.training.server_step import RoundResult

SAVED_SUM = "masked-round.safetensors"


class _SavedSum(MaskedSum):
    scales: Scales
    replies: dict[str, messages.TrainReply]


class MaskedRounds(Rounds):
    def __init__(self, run: TrainingRun, sums: MaskedSums, quorum: int | None) -> None:
        super().__init__(run.job, sums.sites, quorum)
        self._sums, self._path, self._has_warned = sums, run.folder.path / SAVED_SUM, False

    def _train(self, training: Broadcast[Any]) -> RoundResult:
        label = Label(step="train", round=self._state.round + 1)
        words, saved = self._restore(label) or self._collect(label, training)
        # Only founders confirm, and the next round has no use for the keys of some of its sites.
        are_all_there = self.planned <= saved.survivors.keys() & self._sums.peers.keys()
        goes_on = are_all_there and label.round < self._job.settings.rounds
        waiting = replace(training, quorum=lambda _: 0, stalled=self._wait_to_unmask)
        self._replies, words = saved.replies, self._sums.unmask(words, saved, waiting, goes_on)
        sizes = [each.examples for each in saved.replies.values()]
        total = Change(start=self._chain.start, examples=sum(sizes), sums=words, clients=len(sizes))
        result = server_step.aggregate(self._job, self._state, self._chain, [total])
        # Its one change stands for each site's.
        return replace(result, by_client={}, bytes_up=result.bytes_up * len(sizes))

    def _restore(self, label: Label) -> tuple[Tensors, _SavedSum] | None:
        if (
            not self._path.exists()
            or tensor_files.read_header(self._path, _SavedSum).label != label
        ):
            return None
        words, saved = tensor_files.read(self._path, _SavedSum)
        is_due = self._make_zeros(saved.scales, saved.panel).keys() <= words.keys()
        if not is_due or saved.founders != self._sums.founders.hash:
            return None
        note(f"Round {label.round}: unmasking the sum that was saved before the restart.")
        return words, saved

    def _collect(self, label: Label, training: Broadcast[Any]) -> tuple[Tensors, _SavedSum]:
        job, state = self._job, self._state
        has_counts = bool(job.methods.objective.by_class or measurements.list_zeros(job, state))
        keys = self._sums.exchange_keys(label, training)
        panel = self._sums.choose_panel(keys) if has_counts else []
        sizes = [self._sites.holdings[site].train for site in keys.boxes]
        scales = self._make_chain(keys.boxes).plan(self._reader.expect(state, 1), sizes)
        adding = replace(training, request=lambda s: training.request(s).changed(scales=scales))
        try:
            summed = self._sums.collect(
                keys, panel, adding, words := self._make_zeros(scales, panel)
            )
        except PanelLostError:
            raise self._fail(self._sites.faults) from None
        if has_counts and not (panel or self._has_warned):
            self._has_warned = True
            warn(
                f"Round {label.round} has no sums by class, so it does not check the model. A "
                "site that earlier counts were summed over is away, or too few have any."
            )
        replies = {site: self._replies[site] for site in summed.survivors}
        saved = _SavedSum(**dict(summed), scales=scales, replies=replies)
        tensor_files.write(self._path, words, saved)
        return words, saved

    def _make_zeros(self, scales: Scales, panel: list[str]) -> Tensors:
        """In the shapes of a site's words, which the chain then knows."""
        self._chain = Chain(self._job, self._state, scales, is_masked=True)
        like = self._reader.expect(self._state, 1)
        blank = replace(like, weights=self._chain.start, measured=like.measured if panel else {})
        return {name: each.zero_() for name, each in self._chain.encode(blank).sums.items()}

    def _wait_to_unmask(self, stage: Broadcast[Any]) -> None:
        """For the same sites, unless others could go on without them."""
        is_late = stage.seconds >= self._sites.deadline and not stage.returning
        founders = self._sites.online() & self._sums.peers.keys()
        if stage.is_hopeless or (is_late and len(founders) >= self._sums.founders.needed):
            raise VoidError("too few of the sites in its sum are left to unmask it")
