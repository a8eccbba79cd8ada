"""A site's side of secure aggregation: Bonawitz et al. (2017), figure 4, against a lying server.

advertise    two fresh public keys, signed
distribute   shares of its mask key and of its own mask's seed, sealed for each other site
mask         its update, under its own mask and one for each other site
confirm      a signature on the list of sites whose updates arrived
unmask       once enough have signed that list: of each site on it, the share of its seed; of each
             that dropped out, the share of its key. Never both

Beyond the paper, the signature also covers the model that was trained, and a site signs one list
for a round however often that is tried. Its state is on disk, so a restart forgets nothing.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cryptography.exceptions import InvalidTag
from pydantic import ConfigDict, Field

from muskox import files
from muskox.documents import Document, Record, digest
from muskox.errors import MuskoxError
from muskox.privacy.secure_aggregation import primitives

_SHARE = 64  # digits

Hex = Annotated[str, Field(pattern=r"^(?:[0-9a-f]{2})+$", max_length=256)]


class Advert(Record):
    """A site's two public keys for one attempt at a round, signed with its identity."""

    model_config = ConfigDict(extra="forbid", strict=True)

    identity: Hex
    channel: Hex
    mask: Hex
    signature: Hex

    def is_signed(self, run: str, round_: int) -> bool:
        message = _keys_statement(run, round_, self.channel, self.mask)
        return primitives.is_signed(self.identity, self.signature, message)


class BrokenProtocolError(MuskoxError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"Refused a request of the coordinator's, which could have exposed an update: {what}."
        )


class StaleError(Exception):
    """The request is for an attempt that this site is not in, or can no longer be in."""


class _Attempt(Record):
    round: int
    channel: str
    mask: str
    seed: str
    adverts: list[Advert] = Field(default=[])
    boxes: dict[str, str] = Field(default={})  # those that it sealed
    shares: dict[str, str] = Field(default={})  # of each site's mask key, then of its seed
    model: str | None = None  # a hash, once it has masked an update
    survivors: list[str] | None = None


class _Secrets(Document):
    FAULT = "is damaged, so this site cannot know what it has signed. It needs a new run."

    attempt: _Attempt | None = None
    signed: dict[int, str] = Field(default={})  # each round's list, as a hash


def _keys_statement(run: str, round_: int, channel: str, mask: str) -> bytes:
    return primitives.statement("keys", run, round_, channel, mask)


class Masker:
    def __init__(
        self, path: Path, secret: str, run: str, peers: Sequence[str], needed: int
    ) -> None:
        self._path, self._secret, self._run, self._needed = path, secret, run, needed
        self._own, self._peers = primitives.public_identity(secret), sorted(peers)
        self._state = _Secrets.read_if_there(path) or _Secrets()

    def advertise(self, round_: int) -> Advert:
        if self._own not in self._peers:
            raise BrokenProtocolError("this site's key is not among those of the run")
        channel, mask, seed = (primitives.new_secret() for _ in range(3))
        self._save(_Attempt(round=round_, channel=channel, mask=mask, seed=seed))
        channel, mask = map(primitives.public_key, (channel, mask))
        signature = primitives.sign(self._secret, _keys_statement(self._run, round_, channel, mask))
        return Advert(identity=self._own, channel=channel, mask=mask, signature=signature)

    def distribute(self, round_: int, adverts: list[Advert]) -> dict[str, str]:
        attempt, by_peer = self._attempt(round_), {each.identity: each for each in adverts}
        shown = by_peer.get(self._own)
        if shown is None or shown.mask != primitives.public_key(attempt.mask):
            raise StaleError
        if attempt.adverts:  # the reply was lost
            self._require(attempt.adverts == adverts, "it changed the list of keys")
            return attempt.boxes
        self._require_enough(by_peer, among=self._peers)
        keys = [key for each in adverts for key in (each.channel, each.mask)]
        self._require(len(set(keys)) == 2 * len(by_peer) == len(keys), "a key comes twice")
        are_theirs = all(each.is_signed(self._run, round_) for each in adverts)
        self._require(are_theirs, "a site's keys were swapped")
        halves = (
            primitives.split(s, self._needed, len(self._peers))
            for s in (attempt.mask, attempt.seed)
        )
        shares = {peer: key + seed for peer, key, seed in zip(self._peers, *halves, strict=True)}
        with _from_peers():
            boxes = {
                peer: primitives.seal(self._channel(attempt, each, self._own, peer), shares[peer])
                for peer, each in by_peer.items()
                if peer != self._own
            }
        own = {self._own: shares[self._own]}
        self._save(attempt.changed(adverts=adverts, boxes=boxes, shares=own))
        return boxes

    def check_ready(self, round_: int) -> None:
        """Two updates under the same masks would give their difference away."""
        if not (attempt := self._attempt(round_)).adverts or attempt.model:
            raise StaleError

    def take_masks(self, round_: int, boxes: dict[str, str], model: str) -> list[primitives.Mask]:
        """It gives them once. `boxes` are from the sites that are still there."""
        self.check_ready(round_)
        attempt = self._attempt(round_)
        others = {each.identity: each for each in attempt.adverts if each.identity != self._own}
        self._require(boxes.keys() <= others.keys(), "a share is from an unknown site")
        self._require_enough([*boxes, self._own], among=self._peers)
        with _from_peers():
            shares = {
                peer: primitives.unseal(self._channel(attempt, others[peer], peer, self._own), box)
                for peer, box in boxes.items()
            }
            masks = primitives.pair_masks(
                self._own, attempt.mask, {p: others[p].mask for p in boxes}
            )
        self._save(attempt.changed(shares=attempt.shares | shares, model=model))
        return [(bytes.fromhex(attempt.seed), True), *masks]

    def confirm(self, round_: int, survivors: list[str]) -> str:
        attempt, survivors = self._attempt(round_), sorted(set(survivors))
        if attempt.model is None or self._own not in survivors:
            raise StaleError
        self._require_enough(survivors, among=list(attempt.shares))
        self._require(attempt.survivors in (None, survivors), "it changed the list of sites")
        # Two sums of one round that differ by a site would show that site's update.
        if self._state.signed.get(round_, listed := digest(survivors)) != listed:
            raise StaleError
        self._state = self._state.changed(signed=self._state.signed | {round_: listed})
        self._save(attempt := attempt.changed(survivors=survivors))
        return primitives.sign(self._secret, self._transcript(attempt))

    def unmask(self, round_: int, signatures: dict[str, str]) -> dict[str, str]:
        if (attempt := self._attempt(round_)).survivors is None:
            raise StaleError
        message, survivors = self._transcript(attempt), attempt.survivors or []
        alike = [p for p in survivors if primitives.is_signed(p, signatures.get(p, ""), message)]
        self._require(len(alike) >= self._needed, "too few sites confirm the same list and model")
        return {
            peer: both[_SHARE:] if peer in survivors else both[:_SHARE]
            for peer, both in attempt.shares.items()
        }

    def forget(self) -> None:
        """The last round's keys, once the run is over."""
        self._save(None)

    def _transcript(self, attempt: _Attempt) -> bytes:
        keys = digest([each.model_dump() for each in attempt.adverts])
        lists = sorted(attempt.shares), attempt.survivors
        return primitives.statement("sum", self._run, attempt.round, keys, attempt.model, *lists)

    def _channel(self, attempt: _Attempt, other: Advert, sender: str, receiver: str) -> bytes:
        return primitives.agree_key(attempt.channel, other.channel, "shares", sender, receiver)

    def _attempt(self, round_: int) -> _Attempt:
        if self._state.attempt is None or self._state.attempt.round != round_:
            raise StaleError
        return self._state.attempt

    def _save(self, attempt: _Attempt | None) -> None:
        self._state = self._state.changed(attempt=attempt)
        files.write(self._path, json.dumps(self._state.versioned()), private=True)
        files.sync_folder(self._path.parent)

    def _require_enough(self, sites: Collection[str], among: list[str]) -> None:
        self._require(set(sites) <= set(among), "it names a site that has no part in this")
        self._require(len(sites) >= self._needed, f"it has fewer than {self._needed} sites")

    @staticmethod
    def _require(holds: bool, what: str) -> None:
        if not holds:
            raise BrokenProtocolError(what)


def recover_masks(
    peers: Collection[str],
    keys: dict[str, str],
    survivors: list[str],
    revealed: dict[str, dict[str, str]],
) -> list[primitives.Mask]:
    """The coordinator's part: the masks that cancel those left in the sum of the `survivors`.

    `keys` are the public mask keys of all who sent shares. `revealed` has the results of `unmask`.
    """
    numbers = {peer: number for number, peer in enumerate(sorted(peers), 1)}
    masks = []
    for peer in keys:
        secret = primitives.combine({numbers[by]: shares[peer] for by, shares in revealed.items()})
        if peer in survivors:
            masks.append((bytes.fromhex(secret), False))
        else:  # what it would have added cancels what the others did
            masks += primitives.pair_masks(peer, secret, {each: keys[each] for each in survivors})
    return masks


@contextmanager
def _from_peers() -> Iterator[None]:
    try:
        yield
    except (InvalidTag, ValueError):
        raise BrokenProtocolError("another site's key or share is not sound") from None
