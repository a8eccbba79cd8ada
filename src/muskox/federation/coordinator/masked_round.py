"""The coordinator's side of secure aggregation. `masker.py` describes the stages.

The masked sum is saved before any site confirms it. So after a kill the same attempt is finished,
and there is never a second sum of one round. For the same reason, a sum that cannot be read makes
the round void: the weights stay, and the next round begins.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from muskox.documents import Document
from muskox.errors import MuskoxError, some
from muskox.events import note, warn
from muskox.federation.coordinator.reply_checks import (
    BadReplyError,
    ChangeReader,
    DivergedError,
    read_header,
)
from muskox.federation.coordinator.site_pool import Broadcast, ReplanError, Replies, SitePool
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import masker, primitives
from muskox.privacy.secure_aggregation.masker import Advert
from muskox.state import State, Task, Tensors, size
from muskox.store import tensor_files
from muskox.training import server_step
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Change, Sum
from muskox.training.codecs.fixed_point import FixedPoint, OutOfRangeError
from muskox.training.codecs.masking import Masking
from muskox.training.run import TrainingRun
from muskox.training.server_step import EPSILON, RoundResult

T = TypeVar("T")
_MAX_FAILED_ATTEMPTS = 4  # in a row, that sites answered wrongly
_MAX_VOID_ROUNDS = 3  # in a row
_ABSURD = "its sum is absurd, so a site sent a wrong update or share. Masking hides which"


class _VoidError(Exception):
    pass


class _MaskedSum(Document):
    round: int
    masks: dict[str, str]  # the public mask key of each site that sent its shares
    survivors: dict[str, int]  # those whose updates are in the sum, with their client numbers
    examples: int
    planned_shares: float
    by_client: dict[int, dict[str, float]]
    bytes_up: int


class MaskedRounds:
    def __init__(
        self, run: TrainingRun, sites: SitePool, reader: ChangeReader, quorum: int | None
    ) -> None:
        assert run.record.federation is not None
        self._job, self._sites, self._reader = run.job, sites, reader
        self._run_id, self.peers = run.record.federation.run, run.record.federation.peers or {}
        self._threshold = primitives.threshold(run.settings.privacy.min_sites, len(self.peers))
        self._quorum = max(self._threshold, quorum or 0)
        self._path = run.folder.path / "masked-sum.safetensors"
        self._faults: dict[str, str] = {}
        self._failed_attempts = self._void_rounds = 0

    def run_round(
        self, state: State, tasks: Mapping[str, Task], counted: Callable[[str], int]
    ) -> tuple[RoundResult, list[str], dict[str, str]]:
        """With the sites whose changes it used, and why it went without others."""
        self._faults, saved = {}, None
        if self._path.exists():
            words, saved = tensor_files.read(self._path, _MaskedSum)
        if saved and saved.round == state.round + 1:
            note(f"Round {saved.round}: unmasking the sum that was saved before the restart.")
        else:
            words, saved = self._collect_sum(state, tasks, counted)
            tensor_files.write(self._path, words, saved)
        like = self._reader.expect(state, saved.examples)
        fixed_point = FixedPoint(self._job, saved.planned_shares, [*like.stats], like.sums)
        chain = Chain(self._job, state, [fixed_point, Masking(partial(self._recover_masks, saved))])
        total = Change(start=chain.start, examples=saved.examples, sums=words)
        try:
            result = server_step.aggregate(self._job, state, chain, [total])
            used, self._void_rounds = list(saved.survivors), 0
        except (_VoidError, OutOfRangeError) as cause:
            self._declare_void(saved, str(cause) or _ABSURD)
            result, used = (
                RoundResult(replace(state, round=saved.round), {"attacked": 0.0}, {}, 0),
                [],
            )
        self._failed_attempts = 0
        return (
            replace(result, by_client=saved.by_client, bytes_up=saved.bytes_up),
            used,
            self._faults,
        )

    def delete_sum(self) -> None:
        self._path.unlink(missing_ok=True)

    def _collect_sum(
        self, state: State, tasks: Mapping[str, Task], counted: Callable[[str], int]
    ) -> tuple[Tensors, _MaskedSum]:
        round_, held, chain = state.round + 1, self._sites.holdings, Chain(self._job, state)
        if (invited := len(self.peers.keys() & self._sites.link.sites().keys())) < self._quorum:
            raise MuskoxError(
                f"A masked sum of this run needs {self._quorum} sites, and only {invited} of its "
                "sites are still invited. Invite them again, or start a run with another --out."
            )
        adverts, boxes = self._exchange_keys(round_, tasks)
        expected = [self._reader.expect(state, held[site].train) for site in boxes]
        planned, stats = sum(each.share for each in expected) or 1.0, list(expected[0].stats)
        layout = FixedPoint(self._job, planned, stats, expected[0].sums).layout(chain.start)

        def request(site: str) -> messages.TrainMasked:
            own = self.peers[site]
            return messages.TrainMasked(
                task=tasks[site],
                counted=counted(site),
                boxes={self.peers[other]: boxes[other][own] for other in boxes if other != site},
                planned_shares=planned,
                stats=stats,
            )

        def read(site: str, packet: Packet) -> tuple[Change, float | None]:
            return self._reader.read(packet, chain, tasks[site], held[site].train, layout)

        training = Broadcast(
            label=f"Round {round_}",
            sites=lambda: boxes,
            request=request,
            read=read,
            tensors=messages.pack_state(state),
            reply_limit=size(layout) + messages.SMALL_REPLY,
        )
        replies = self._ask(training, others=tasks, state=state)
        total = Sum(change for change, _ in replies.values()).finish()
        by_client = {
            tasks[site].client: {"attacked": tasks[site].adversarial_ratio}
            | ({} if epsilon is None else {EPSILON: epsilon})
            for site, (_, epsilon) in replies.items()
        }
        return total.sums, _MaskedSum(
            round=round_,
            masks={site: adverts[site].mask for site in boxes},
            survivors={site: tasks[site].client for site in replies},
            examples=total.examples,
            planned_shares=planned,
            by_client=by_client,
            bytes_up=total.nbytes * len(replies),
        )

    def _exchange_keys(
        self, round_: int, asked: Collection[str]
    ) -> tuple[dict[str, Advert], dict[str, dict[str, str]]]:
        """Each site's public keys, and the shares that it has sealed for the others."""

        def read(site: str, packet: Packet) -> Advert:
            advert = read_header(packet, Advert)
            if advert.identity != self.peers[site]:
                raise BadReplyError("the site has another key than it began the run with")
            if not advert.is_signed(self._run_id, round_):
                raise BadReplyError("its signature is wrong")
            return advert

        advertising = Broadcast(
            label=f"Round {round_}, keys",
            sites=lambda: asked,
            request=lambda site: messages.Advertise(round=round_),
            read=read,
        )
        adverts = self._ask(advertising, others=asked)
        distributing = Broadcast(
            label=f"Round {round_}, shares",
            sites=lambda: adverts,
            request=lambda site: messages.Distribute(round=round_, adverts=[*adverts.values()]),
            read=lambda site, packet: self._read_shares(packet, adverts.keys() - {site}),
        )
        return adverts, self._ask(distributing, others=asked)

    def _read_shares(self, packet: Packet, sites: Collection[str]) -> dict[str, str]:
        found = read_header(packet, messages.SharesReply).by_peer
        if found.keys() != {self.peers[site] for site in sites}:
            raise BadReplyError("it does not hold a share for each site")
        return found

    def _recover_masks(self, saved: _MaskedSum) -> list[primitives.Mask]:
        """Those that cancel the masks that are left in the sum."""
        peers, survivors = self.peers, [self.peers[site] for site in saved.survivors]
        confirming = Broadcast(
            label=f"Round {saved.round}, confirming",
            sites=lambda: saved.survivors,
            request=lambda site: messages.Confirm(round=saved.round, survivors=survivors),
            read=lambda site, packet: read_header(packet, messages.ConfirmReply).signature,
        )
        confirmed = self._ask(confirming, is_summed=True)
        signatures = {peers[site]: signature for site, signature in confirmed.items()}
        unmasking = Broadcast(
            label=f"Round {saved.round}, unmasking",
            sites=lambda: confirmed,
            request=lambda site: messages.Unmask(round=saved.round, signatures=signatures),
            read=lambda site, packet: self._read_shares(packet, saved.masks),
        )
        revealed = self._ask(unmasking, others=saved.survivors, is_summed=True)
        shares = {peers[site]: revealed[site] for site in [*revealed][: self._threshold]}
        keys = {peers[site]: key for site, key in saved.masks.items()}
        try:
            return masker.recover_masks(peers.values(), keys, survivors, shares)
        except ValueError:
            raise _VoidError(_ABSURD) from None

    def _declare_void(self, saved: _MaskedSum, cause: str) -> None:
        self._void_rounds += 1
        self._sites.log.add("void", round=saved.round, reason=cause)
        if self._void_rounds == _MAX_VOID_ROUNDS:
            raise MuskoxError(
                f"{_MAX_VOID_ROUNDS} rounds in a row are void. In round {saved.round}, of "
                f"{some(list(saved.survivors))}, {cause}. The last checkpoint is kept."
            )
        warn(f"Round {saved.round} is void, and changes no weight: {cause}.")
        self._faults |= dict.fromkeys(saved.survivors, "the round is void")

    def _ask(
        self,
        broadcast: Broadcast[T],
        *,
        others: Collection[str] = (),
        state: State | None = None,
        is_summed: bool = False,
    ) -> dict[str, T]:
        """Without a quorum, the round begins again once one of the `others` can be added."""

        def until(replies: Replies[T]) -> bool:
            if replies.has_quorum or replies.working:
                return self._sites.is_complete(replies)
            if state and len(replies.asked) == len(replies.failed_with(DivergedError)):
                raise server_step.divergence_error(state, f", at every site: {some(replies.asked)}")
            online = self._sites.online() & self.peers.keys()
            is_hopeless = len(replies.asked) - len(replies.faults) < replies.needed
            if replies.faults and is_hopeless and not is_summed:
                raise self._fail_attempt(broadcast.label, replies)
            if online & set(others) - set(replies.asked):
                raise ReplanError
            if is_summed:
                is_late = replies.seconds >= self._sites.deadline and not replies.returning
                if is_hopeless or (is_late and len(online) >= self._quorum):
                    raise _VoidError("too few of the sites in its sum are left to unmask it")
            elif set(others) - self._sites.link.sites().keys():  # a site was revoked
                raise ReplanError
            return False

        needed = self._threshold if is_summed else self._quorum
        replies = self._sites.gather(replace(broadcast, needed=lambda asked: needed), until)
        self._faults |= {site: str(fault) for site, fault in replies.faults.items()}
        return dict(sorted(replies.accepted.items()))

    def _fail_attempt(self, label: str, replies: Replies[T]) -> Exception:
        self.delete_sum()
        self._failed_attempts += 1
        if self._failed_attempts < _MAX_FAILED_ATTEMPTS:
            return ReplanError()
        reasons = some([f"{site}: {fault}" for site, fault in replies.faults.items()], 3)
        return MuskoxError(
            f"{label}: fewer than {replies.needed} sites can take part ({reasons}). The last "
            "checkpoint is kept. Put that right, and run this command again."
        )
