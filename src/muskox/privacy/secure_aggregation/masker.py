"""A site's side of secure aggregation: Bonawitz et al. (2017), figure 4, against a lying server.

advertise    two fresh public keys, signed
distribute   shares of its mask key and of its own mask's seed, sealed for each founder
mask         its words, under its own mask and one for each other site
confirm      a signature on the list of sites whose words arrived
unmask       once enough have signed that list: of each site on it, the share of its seed; of each
             that dropped out, the share of its key. Never both

Beyond the paper:
- Only *founders*, the sites that the run began with, hold shares, sign, and count towards the
  threshold. A site that comes later may be made up, and so gets no say.
- Masks depend on the *terms*, a hash of the model and the request. Those of a site that was told
  something else never cancel (Pasquini et al., 2022).
- A founder signs no two sums that could be subtracted from each other. See `memory.py`.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from muskox.documents import digest
from muskox.errors import MuskoxError
from muskox.privacy.secure_aggregation import ROWS, primitives, quorum
from muskox.privacy.secure_aggregation.memory import Attempt, Memory, StaleError
from muskox.privacy.secure_aggregation.rules import Advert, Cohort, Founders, Label
from muskox.state import Tensors

_SHARE = 64  # digits


class BrokenProtocolError(MuskoxError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"Refused a request of the coordinator's, which could have exposed an update: {what}."
        )


class Masker:
    def __init__(self, path: Path, secret: str, founders: Founders) -> None:
        self.memory, self._secret, self.founders = Memory(path), secret, founders
        self.identity = primitives.public_identity(secret)

    def advertise(self, label: Label, *, abstains: bool) -> Advert:
        self.memory.refuse_signed(label)
        channel, mask, seed = (primitives.new_secret() for _ in range(3))
        self.memory.save(label, Attempt(round=label.round, channel=channel, mask=mask, seed=seed))
        own, (channel, mask) = self.identity, map(primitives.public_key, (channel, mask))
        statement = self.founders.statement(label, channel, mask, abstains)
        signed = primitives.sign(self._secret, statement)
        return Advert(identity=own, channel=channel, mask=mask, abstains=abstains, signature=signed)

    def distribute(self, label: Label, adverts: list[Advert]) -> dict[str, str]:
        attempt, by_peer = self.memory.recall(label), {each.identity: each for each in adverts}
        own, numbers = self.identity, self.founders.numbers
        if own not in by_peer or by_peer[own].mask != primitives.public_key(attempt.mask):
            raise StaleError
        if attempt.adverts:  # the reply was lost
            _require(attempt.adverts == adverts, "it changed the list of keys")
            return attempt.boxes
        self._require_enough(by_peer, among=by_peer)
        keys = [key for each in adverts for key in (each.channel, each.mask)]
        _require(len(set(keys)) == 2 * len(by_peer) == len(keys), "a key comes twice")
        are_theirs = all(self.founders.is_signed(label, each) for each in adverts)
        _require(are_theirs, "a site's keys were swapped")
        polynomials = [
            [secret, *(primitives.new_secret() for _ in range(self.founders.needed - 1))]
            for secret in (attempt.mask, attempt.seed)
        ]
        # The third part of a share is this site's part of a key that only the founders know.
        part = primitives.derive_key(bytes.fromhex(attempt.channel), "founders")[:16].hex()
        shares = {
            peer: "".join(primitives.share(each, numbers[peer]) for each in polynomials) + part
            for peer in by_peer.keys() & numbers.keys()
        }
        kept = {own: shares.pop(own)} if own in shares else {}
        channels = {peer: _agree(attempt, by_peer[peer], own) for peer in shares}
        boxes = {peer: primitives.seal(key, shares[peer]) for peer, key in channels.items()}
        self.memory.save(label, attempt.changed(adverts=adverts, boxes=boxes, shares=kept))
        return boxes

    def check_ready(self, label: Label) -> None:
        """Two messages under the same masks would give their difference away."""
        if not (attempt := self.memory.recall(label)).adverts or attempt.terms:
            raise StaleError

    def open_boxes(self, label: Label, cohort: Cohort) -> tuple[dict[str, str], quorum.Seat | None]:
        """The shares that this site holds, and its seat among the founders, if it is one."""
        self.check_ready(label)
        attempt = self.memory.recall(label)
        adverts = {each.identity: each for each in attempt.adverts}
        self._require_enough(cohort.sites, among=adverts)
        _require(self.identity in cohort.sites, "it leaves this site out")
        if self.identity not in self.founders.keys:
            return {}, None
        _require({*cohort.boxes, self.identity} == {*cohort.sites}, "a site's share is missing")
        channels = {peer: _agree(attempt, adverts[peer], peer) for peer in cohort.boxes}
        with _from_peers():
            shares = {p: primitives.unseal(key, cohort.boxes[p]) for p, key in channels.items()}
        shares = attempt.shares | shares
        parts = {p: shares[p][2 * _SHARE :] for p in sorted(shares) if p in self.founders.keys}
        return shares, quorum.take_seat(parts, self.identity)

    def mask(self, label: Label, cohort: Cohort, terms: str, words: Tensors) -> None:
        """In place, and once."""
        (shares, seat), attempt = self.open_boxes(label, cohort), self.memory.recall(label)
        terms = digest([terms, sorted(cohort.sites), sorted(cohort.panel)])
        keys = {a.identity: a.mask for a in attempt.adverts if a.identity in cohort.sites}
        with _from_peers():
            masks = self.founders.pair_masks(self.identity, attempt.mask, keys, terms)
        attempt = attempt.changed(shares=shares, terms=terms, panel=sorted(cohort.panel))
        self.memory.save(label, attempt)
        if ROWS in words:  # they tell which classes a site holds, as counts do
            seat = seat if self.identity in cohort.panel else None
            seats, needed = self.founders.count(cohort.sites), self.founders.privacy.min_sites
            quorum.lock_rows(words, seat, seats, needed)
        primitives.apply_masks(words, [(bytes.fromhex(attempt.seed), True), *masks])

    def confirm(self, label: Label, survivors: list[str]) -> str:
        attempt, survivors = self.memory.recall(label), sorted(set(survivors))
        if attempt.terms is None or self.identity not in survivors:
            raise StaleError
        self._require_enough(survivors, among=attempt.shares)
        if attempt.survivors is None:  # or else the reply was lost
            if panel := {*attempt.panel}:
                is_sound = self.founders.is_panel(panel, attempt.adverts) and panel <= {*survivors}
                _require(is_sound, "it adds up the counts of too few sites")
            # A run's founders change only if this site's owner agrees. Before a run, nobody asks.
            topic = self.founders.topic(label) + self.founders.hash * (label.step != "classes")
            self.memory.save_signed(label, attempt := attempt.changed(survivors=survivors), topic)
        _require(attempt.survivors == survivors, "it changed the list of sites")
        return primitives.sign(self._secret, self._transcript(label, attempt))

    def unmask(self, label: Label, signatures: dict[str, str]) -> tuple[dict[str, str], str]:
        """With the terms, which the masks of a site that dropped out depend on."""
        attempt = self.memory.recall(label)
        if (survivors := attempt.survivors) is None or attempt.terms is None:
            raise StaleError
        message = self._transcript(label, attempt)
        alike = (p for p in survivors if primitives.is_signed(p, signatures.get(p, ""), message))
        is_agreed = self.founders.count(alike) >= self.founders.needed
        _require(is_agreed, "too few sites confirm the same list and model")
        return {
            peer: parts[_SHARE : 2 * _SHARE] if peer in survivors else parts[:_SHARE]
            for peer, parts in attempt.shares.items()
        }, attempt.terms

    def _transcript(self, label: Label, attempt: Attempt) -> bytes:
        keys = digest([each.model_dump() for each in attempt.adverts])
        return self.founders.statement(label, keys, attempt.terms, attempt.survivors)

    def _require_enough(self, sites: Collection[str], among: Collection[str]) -> None:
        _require(set(sites) <= set(among), "it names a site that has no part in this")
        is_enough = self.founders.count(sites) >= (needed := self.founders.needed)
        _require(is_enough, f"it has fewer than {needed} of the sites that the run began with")


def _agree(attempt: Attempt, other: Advert, sender: str) -> bytes:
    with _from_peers():
        return primitives.agree_key(attempt.channel, other.channel, "shares", sender)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise BrokenProtocolError(what)


@contextmanager
def _from_peers() -> Iterator[None]:
    """Another site's unsound key or share must not end this site's process."""
    try:
        yield
    except ValueError:
        raise StaleError from None
