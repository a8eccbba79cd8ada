"""The coordinator's side of secure aggregation. `secure/masker.py` describes the stages.

The masked sum is saved before any site confirms it. So after a kill the same attempt is finished,
and there is never a second sum of one round. For the same reason, a sum that cannot be read makes
the round void: the weights stay, and the next round begins.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from muskox.core import State, Task, under
from muskox.documents import Document
from muskox.errors import MuskoxError, some
from muskox.events import note, warn
from muskox.federation.coordinator import replies
from muskox.federation.coordinator.polls import Poll, Question, ReplanError, Sites
from muskox.federation.coordinator.replies import BadReplyError
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import masker, primitives
from muskox.store import tensor_files
from muskox.training import server_step
from muskox.training.codecs.fixed_point import Codec, TooLargeError, Words
from muskox.training.run import TrainingRun
from muskox.training.server_step import SPENT, Summed

T = TypeVar("T")
_MOST_FAILURES = 4  # attempts in a row that sites answered wrongly
_MOST_VOID = 3  # rounds in a row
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


@dataclass(frozen=True)
class Ended:
    summed: Summed
    survivors: list[str]
    faults: dict[str, str]


class MaskedRounds:
    def __init__(
        self, run: TrainingRun, sites: Sites, reader: replies.UpdateReader, quorum: int | None
    ) -> None:
        assert run.record.federation is not None
        self._run, self._sites, self._reader = run, sites, reader
        self.peers = run.record.federation.peers or {}
        self._threshold = primitives.threshold(run.settings.privacy.min_sites, len(self.peers))
        self._quorum = max(self._threshold, quorum or 0)
        self._path, self._failures = run.folder.path / "masked-sum.safetensors", 0
        self._faults: dict[str, str] = {}
        self._void = 0

    def carry_out(
        self, state: State, tasks: Mapping[str, Task], counted: Callable[[str], int]
    ) -> Ended:
        self._faults, saved = {}, None
        if self._path.exists():
            tensors, saved = tensor_files.read(self._path, _MaskedSum)
        if saved and saved.round == state.round + 1:
            note(f"Round {saved.round}: unmasking the sum that was saved before the restart.")
            words = tensors["narrow"], tensors["wide"]
        else:
            saved, words = self._collect(state, tasks, counted)
            tensor_files.write(self._path, {"narrow": words[0], "wide": words[1]}, saved)
        try:
            self._unmask(saved, words)
            summed, self._void = self._decoded(state, saved, words), 0
        except _VoidError as cause:
            summed = self._voided(saved, str(cause))
        self._failures = 0
        return Ended(summed, list(saved.survivors), self._faults)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)

    def _collect(
        self, state: State, tasks: Mapping[str, Task], counted: Callable[[str], int]
    ) -> tuple[_MaskedSum, Words]:
        round_, held = state.round + 1, self._sites.holdings
        if (invited := len(self.peers.keys() & self._sites.link.sites().keys())) < self._quorum:
            raise MuskoxError(
                f"A masked sum of this run needs {self._quorum} sites, and only {invited} of its "
                "sites are still invited. Invite them again, or start a run with another --out."
            )
        adverts = self._adverts(round_, tasks)
        boxes = self._boxes(round_, adverts, tasks)
        terms = [self._reader.term(held[site], round_) for site in boxes]
        planned = sum(term.scale for term in terms) or 1.0
        like = Codec(self._run.job, state.weights, planned).blank(terms[0])

        def order(site: str) -> messages.TrainMasked:
            own = self.peers[site]
            return messages.TrainMasked(
                task=tasks[site],
                counted=counted(site),
                boxes={self.peers[other]: boxes[other][own] for other in boxes if other != site},
                planned_shares=planned,
                stats=list(under("stats", terms[0].extras)),
            )

        def read(site: str, packet: Packet) -> tuple[messages.Trained, Words]:
            stated, groups = replies.trained(packet, tasks[site], held[site])
            words = [groups.get("masked", {}).get(name) for name in ("narrow", "wide")]
            for each, due in zip(words, like, strict=True):
                if each is None or (each.shape, each.dtype) != (due.shape, due.dtype):
                    raise BadReplyError("it is not a masked update of this model")
            return stated, (groups["masked"]["narrow"], groups["masked"]["wide"])

        size = sum(each.nbytes for each in like)
        question = Question(
            label=f"Round {round_}",
            sites=lambda: boxes,
            order=order,
            read=read,
            needed=lambda asked: self._quorum,
            tensors=messages.pack(weights=state.weights, shared=state.shared),
            reply_limit=size + messages.SMALL_REPLY,
        )
        answers = self._ask(question, others=tasks, state=state)
        for _, words in answers.values():
            for total, each in zip(like, words, strict=True):
                total.add_(each)
        by_client = {
            tasks[site].client: {"attacked": tasks[site].adversarial_ratio}
            | ({} if stated.epsilon is None else {SPENT: stated.epsilon})
            for site, (stated, _) in answers.items()
        }
        saved = _MaskedSum(
            round=round_,
            masks={site: adverts[site].mask for site in boxes},
            survivors={site: tasks[site].client for site in answers},
            examples=sum(stated.examples for stated, _ in answers.values()),
            planned_shares=planned,
            by_client=by_client,
            bytes_up=size * len(answers),
        )
        return saved, like

    def _adverts(self, round_: int, asked: Collection[str]) -> dict[str, messages.Advert]:
        assert self._run.record.federation is not None
        run = self._run.record.federation.run

        def read(site: str, packet: Packet) -> messages.Advert:
            advert = replies.header(packet, messages.Advert)
            said = masker.advertised(run, round_, advert.channel, advert.mask)
            if advert.identity != self.peers[site]:
                raise BadReplyError("the site has another key than it began the run with")
            if not primitives.is_signed(advert.identity, advert.signature, said):
                raise BadReplyError("its signature is wrong")
            return advert

        question = Question(
            label=f"Round {round_}, keys",
            sites=lambda: asked,
            order=lambda site: messages.Advertise(round=round_),
            read=read,
            needed=lambda asked: self._quorum,
        )
        return self._ask(question, others=asked)

    def _boxes(
        self, round_: int, adverts: dict[str, messages.Advert], others: Collection[str]
    ) -> dict[str, dict[str, str]]:
        order = messages.Distribute(round=round_, adverts=list(adverts.values()))
        question = Question(
            label=f"Round {round_}, shares",
            sites=lambda: adverts,
            order=lambda site: order,
            read=lambda site, packet: self._for_each(packet, adverts.keys() - {site}),
            needed=lambda asked: self._quorum,
        )
        return self._ask(question, others=others)

    def _for_each(self, packet: Packet, sites: Collection[str]) -> dict[str, str]:
        found = replies.header(packet, messages.ForEachPeer).by_peer
        if found.keys() != {self.peers[site] for site in sites}:
            raise BadReplyError("it does not hold a share for each site")
        return found

    def _unmask(self, saved: _MaskedSum, words: Words) -> None:
        """In place."""
        peers, survivors = self.peers, [self.peers[site] for site in saved.survivors]
        confirming = Question(
            label=f"Round {saved.round}, confirming",
            sites=lambda: saved.survivors,
            order=lambda site: messages.Confirm(round=saved.round, survivors=survivors),
            read=lambda site, packet: replies.header(packet, messages.Confirmed).signature,
            needed=lambda asked: self._threshold,
        )
        signatures = {
            peers[site]: each for site, each in self._ask(confirming, is_summed=True).items()
        }
        revealing = Question(
            label=f"Round {saved.round}, unmasking",
            sites=lambda: [site for site in saved.survivors if peers[site] in signatures],
            order=lambda site: messages.Unmask(round=saved.round, signatures=signatures),
            read=lambda site, packet: self._for_each(packet, saved.masks),
            needed=lambda asked: self._threshold,
        )
        answers = self._ask(revealing, others=saved.survivors, is_summed=True)
        revealed = list(answers.items())[: self._threshold]
        numbers = {identity: n for n, identity in enumerate(sorted(peers.values()), 1)}
        theirs = {peers[site]: saved.masks[site] for site in saved.survivors}
        for site in saved.masks:
            try:
                shares = {numbers[peers[holder]]: each[peers[site]] for holder, each in revealed}
                secret = primitives.combined(shares)
                if site in saved.survivors:
                    primitives.apply(words, [(bytes.fromhex(secret), False)])
                else:  # what it would have added cancels what the others did
                    primitives.apply(words, primitives.pair_masks(peers[site], secret, theirs))
            except ValueError:
                raise _VoidError(_ABSURD) from None

    def _decoded(self, state: State, saved: _MaskedSum, words: Words) -> Summed:
        like = self._reader.term(next(iter(self._sites.holdings.values())), saved.round)
        try:
            term = Codec(self._run.job, state.weights, saved.planned_shares).decode(words, like)
        except TooLargeError:
            raise _VoidError(_ABSURD) from None
        variances = (v for k, v in term.weights.items() if k.endswith("running_var"))
        if term.extras["counts"][1] != saved.examples or any((v < -1e-3).any() for v in variances):
            raise _VoidError(_ABSURD)
        return Summed(term, saved.by_client, saved.bytes_up)

    def _voided(self, saved: _MaskedSum, cause: str) -> Summed:
        self._void += 1
        self._sites.log.add("void", round=saved.round, reason=cause)
        if self._void == _MOST_VOID:
            raise MuskoxError(
                f"{_MOST_VOID} rounds in a row are void. In round {saved.round}, of "
                f"{some(list(saved.survivors))}, {cause}. The last checkpoint is kept."
            )
        warn(f"Round {saved.round} is void, and changes no weight: {cause}.")
        self._faults |= dict.fromkeys(saved.survivors, "the round is void")
        return Summed(None, saved.by_client, saved.bytes_up)

    def _ask(
        self,
        question: Question[T],
        *,
        others: Collection[str] = (),
        state: State | None = None,
        is_summed: bool = False,
    ) -> dict[str, T]:
        """Without a quorum, the round begins again once one of the `others` can be added."""

        def until(poll: Poll[T]) -> bool:
            if poll.has_quorum or poll.working:
                return self._sites.in_time(poll)
            faults = poll.faults.values()
            if state and len(poll.asked) == sum(
                isinstance(f, replies.DivergedError) for f in faults
            ):
                raise server_step.diverged(state, f", at every site: {some(poll.asked)}")
            present = self._sites.link.sites()
            online = {site for site in self.peers if site in present and present[site].session}
            is_hopeless = len(poll.asked) - len(faults) < poll.needed
            if faults and is_hopeless and not is_summed:
                raise self._failed(question, poll)
            if online & set(others) - set(poll.asked):
                raise ReplanError
            if is_summed:
                is_late = poll.seconds >= self._sites.deadline and not poll.returning
                if is_hopeless or (is_late and len(online) >= self._quorum):
                    raise _VoidError("too few of the sites in its sum are left to unmask it")
            elif set(others) - present.keys():  # a site was revoked
                raise ReplanError
            return False

        poll = self._sites.gather(question, until)
        self._faults |= {site: str(fault) for site, fault in poll.faults.items()}
        return dict(sorted(poll.answers.items()))

    def _failed(self, question: Question[T], poll: Poll[T]) -> Exception:
        self.close()
        self._failures += 1
        if self._failures < _MOST_FAILURES:
            return ReplanError()
        reasons = some([f"{site}: {fault}" for site, fault in poll.faults.items()], 3)
        return MuskoxError(
            f"{question.label}: fewer than {poll.needed} sites can take part ({reasons}). The last "
            "checkpoint is kept. Put that right, and run this command again."
        )
