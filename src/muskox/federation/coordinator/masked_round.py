"""A round of training as a masked sum.

The sum is saved before any site confirms it, so after a kill the same attempt is finished. A site
signs for one sum of a round, so one that cannot be read makes the round void.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from muskox.errors import MuskoxError, some
from muskox.events import note, warn
from muskox.federation.coordinator.masked_sums import MaskedSum, MaskedSums, Order, PanelLostError
from muskox.federation.coordinator.reply_checks import SignedError, UpdateReader
from muskox.federation.coordinator.site_pool import ReplanError, Replies, SitePool
from muskox.federation.protocol import messages
from muskox.privacy.secure_aggregation.masker import Label
from muskox.state import State, Task, Tensors, size
from muskox.store import tensor_files
from muskox.training import measurements, server_step
from muskox.training.codecs import clip
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Change, VoidError
from muskox.training.codecs.fixed_point import FixedPoint
from muskox.training.run import TrainingRun
from muskox.training.server_step import RoundResult

_MOST_FAILED = 4  # attempts in a row, that sites answered wrongly


class _SavedSum(MaskedSum):
    scales: messages.Scales
    replies: dict[str, messages.TrainReply]


class MaskedRounds:
    def __init__(
        self, run: TrainingRun, sites: SitePool, sums: MaskedSums, reader: UpdateReader, quorum: int
    ) -> None:
        self._job, self._sites, self._sums, self._reader = run.job, sites, sums, reader
        self._quorum, self._failed = quorum, 0
        self._has_rows, self._has_warned = bool(run.job.methods.objective.by_class), False
        self._path = run.folder.path / "masked-round.safetensors"

    def run_round(
        self,
        state: State,
        tasks: Mapping[str, Task],
        counted: Callable[[str], int],
        stalled: Callable[[Replies[Any]], None],
    ) -> tuple[RoundResult, dict[str, messages.TrainReply]]:
        label, saved = Label(step="train", round=state.round + 1), None
        if self._path.exists():
            words, saved = tensor_files.read(self._path, _SavedSum)
        try:
            if saved and (saved.label, saved.founders) == (label, self._sums.founders.hash):
                note(f"Round {label.round}: unmasking the sum that was saved before the restart.")
            else:
                words, saved = self._collect(state, label, tasks, counted, stalled)
                tensor_files.write(self._path, words, saved)
            sent, self._failed = size(words) * len(saved.survivors), 0
            words = self._sums.unmask(words, saved, self._wait_to_unmask)
        except PanelLostError:
            raise self._fail(f"Round {label.round}", self._sums.faults) from None
        except VoidError as cause:
            return server_step.skip(state, str(cause)), {}
        if self._has_rows and not (saved.panel or self._has_warned):
            self._has_warned = True
            warn(
                f"Round {label.round} leaves the prototypes as they were, since a site that counts "
                "are summed over is not in it, or too few sites add counts."
            )
        chain = self._make_chain(state, saved.scales, has_counts=bool(saved.panel))[0]
        examples = sum(reply.examples for reply in saved.replies.values())
        total = Change(start=chain.start, examples=examples, sums=words, clients=len(saved.replies))
        result = server_step.aggregate(self._job, state, chain, [total])
        return replace(result, by_client={}, bytes_up=sent), saved.replies

    def delete_sum(self) -> None:
        self._path.unlink(missing_ok=True)

    def _collect(
        self,
        state: State,
        label: Label,
        tasks: Mapping[str, Task],
        counted: Callable[[str], int],
        stalled: Callable[[Replies[Any]], None],
    ) -> tuple[Tensors, _SavedSum]:
        held, replies, scales = self._sites.holdings, dict[str, messages.TrainReply](), []

        def make_order(cohort: list[str], panel: list[str]) -> Order:
            sizes = [held[site].train for site in cohort]
            weigher = Chain(self._job, state, most := clip.limit_examples(self._job, sizes))
            like = [weigher.weigh(self._reader.expect(state, each)) for each in sizes]
            planned, stats = sum(each.share for each in like) or 1.0, [*like[0].stats]
            scales.append(messages.Scales(most_examples=most, planned_shares=planned, stats=stats))
            return Order(
                request=lambda site, own: messages.Train(
                    task=tasks[site], counted=counted(site), masking=(own, scales[0])
                ),
                words=self._make_chain(state, scales[0], has_counts=bool(panel))[1],
                check=lambda site, packet: replies.update(
                    {site: self._reader.read_header(packet, tasks[site], held[site].train)}
                ),
                tensors=messages.pack_state(state),
            )

        def wait(waiting: Replies[Any]) -> None:
            """Without a quorum, the round begins again once another site can be added."""
            stalled(waiting)
            if waiting.failed_with(SignedError) and waiting.is_hopeless:
                raise VoidError("the sites have signed for a sum of it that is no longer here")
            if waiting.faults and waiting.is_hopeless:
                raise self._fail(f"Round {label.round}", waiting.faults)
            if self._sites.online() & tasks.keys() - {*waiting.asked}:
                raise ReplanError

        has_counts = self._has_rows or bool(measurements.list_zeros(self._job, state))
        words, summed = self._sums.collect(
            label, tasks, make_order, wait, has_counts=has_counts, least=self._quorum
        )
        kept = {site: replies[site] for site in summed.survivors}
        return words, _SavedSum(**dict(summed), scales=scales[0], replies=kept)

    def _make_chain(
        self, state: State, scales: messages.Scales, *, has_counts: bool
    ) -> tuple[Chain, Tensors]:
        """With zeros in the shapes of its words."""
        like = self._reader.expect(state, 1)
        like = like if has_counts else replace(like, measured={})
        change = Chain(self._job, state, scales.most_examples).encode(like)
        fixed_point = FixedPoint(self._job, scales.planned_shares, scales.stats, change.sums)
        return Chain(self._job, state, scales.most_examples, fixed_point), fixed_point.zeros(
            change.start
        )

    def _wait_to_unmask(self, replies: Replies[Any]) -> None:
        """For the same sites, unless others could go on without them."""
        is_late = replies.seconds >= self._sites.deadline and not replies.returning
        online = len(self._sites.online() & self._sums.peers.keys())
        if replies.is_hopeless or (is_late and online >= self._sums.founders.needed):
            raise VoidError("too few of the sites in its sum are left to unmask it")

    def _fail(self, title: str, faults: Mapping[str, Exception]) -> Exception:
        self._failed += bool(faults)
        if self._failed < _MOST_FAILED:
            return ReplanError()
        reasons = some([f"{site}: {fault}" for site, fault in faults.items()], 3)
        return MuskoxError(
            f"{title}: too few sites can take part ({reasons}). The last checkpoint is kept. Put "
            "that right, or revoke the site, and run this command again."
        )
