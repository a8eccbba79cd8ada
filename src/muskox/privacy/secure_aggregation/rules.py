"""What both ends of a masked sum go by: its messages, and who must be in it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from muskox.config.settings import MOST_MASKED, PrivacySettings
from muskox.documents import Record
from muskox.privacy.secure_aggregation import primitives


def _refuse_repeats(keys: list[str]) -> list[str]:
    if len(set(keys)) < len(keys):
        raise ValueError("a key comes twice")
    return keys


Hex = Annotated[str, Field(pattern=r"^(?:[0-9a-f]{2})+$", max_length=256)]
Key = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # or two lists could share a fingerprint
Peers = Annotated[list[Key], Field(max_length=MOST_MASKED), AfterValidator(_refuse_repeats)]
ByPeer = Annotated[dict[Hex, Hex], Field(max_length=MOST_MASKED)]


class Sent(Record):
    model_config = ConfigDict(extra="forbid", strict=True)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Label(Sent):
    """Which sum this is."""

    step: Literal["classes", "train", "point", "score"]
    round: int = 0


class Advert(Sent):
    """A site's two public keys for one attempt at a sum, signed with its identity."""

    identity: Hex
    channel: Hex
    mask: Hex
    abstains: bool  # it has no counts to add, so it is on no panel
    signature: Hex


class Cohort(Sent):
    """The sites whose shares arrived, with those that the founders sealed for this site."""

    sites: Peers
    panel: Peers
    boxes: ByPeer


def threshold(privacy: PrivacySettings, founders: int) -> int:
    """Any two sets that can unmask a sum have a third in common or, by a majority, one site."""
    return max(privacy.min_sites, (founders // 2 if privacy.majority else 2 * founders // 3) + 1)


@dataclass
class Founders:
    run: str
    keys: Collection[str]
    privacy: PrivacySettings

    def __post_init__(self) -> None:
        self.needed = threshold(self.privacy, len(self.keys))
        self.numbers = {key: number for number, key in enumerate(sorted(self.keys), 1)}
        self.hash = primitives.fingerprint(*self.keys)

    def count(self, sites: Iterable[str]) -> int:
        return len(set(sites).intersection(self.keys))

    def is_noised(self, label: Label) -> bool:
        """Epsilon covers such counts, so any site adds them, and any set of sites may."""
        return label.step == "train" and self.privacy.adds_noise

    def topic(self, label: Label) -> str:
        if self.is_noised(label):
            return f"round {label.round}"
        return "counts" if label.step in {"train", "point"} else label.step

    def statement(self, label: Label, *parts: object) -> bytes:
        return primitives.statement(self.run, self.hash, label.step, label.round, *parts)

    def is_signed(self, label: Label, advert: Advert) -> bool:
        message = self.statement(label, advert.channel, advert.mask, advert.abstains)
        return primitives.is_signed(advert.identity, advert.signature, message)

    def is_panel(self, panel: Collection[str], adverts: Iterable[Advert]) -> bool:
        """It may lack the sites that abstain, as long as it keeps two that do not collude."""
        out = {each.identity for each in adverts if each.abstains}
        every = len(self.keys)
        colluders = 0 if self.privacy.majority else min(2 * (2 * every // 3) + 1 - every, every - 2)
        is_large = self.count(panel) >= max(self.privacy.min_sites, colluders + 2)
        return is_large and self.count([*panel, *out]) >= self.needed and out.isdisjoint(panel)

    def pair_masks(self, own: str, secret: str, keys: ByPeer, terms: str) -> list[primitives.Mask]:
        """One for each other site, which adds what this one subtracts. Two latecomers have none."""
        return [
            (primitives.agree_key(secret, key, "mask", terms), own < peer)
            for peer, key in keys.items()
            if peer != own and self.count([own, peer])
        ]

    def recover_masks(
        self, keys: ByPeer, survivors: Collection[str], revealed: dict[str, ByPeer], terms: str
    ) -> Iterator[primitives.Mask]:
        """Those that cancel the masks which are left in the sum of the `survivors`.

        `keys` are the cohort's public mask keys. `revealed` has the founders' results of `unmask`.
        """
        enough = [*revealed.items()][: self.needed]
        for peer in keys:
            secret = primitives.combine({self.numbers[by]: shares[peer] for by, shares in enough})
            if peer in survivors:
                yield bytes.fromhex(secret), False
            else:  # what it would have added cancels what the others did
                yield from self.pair_masks(peer, secret, {k: keys[k] for k in survivors}, terms)
