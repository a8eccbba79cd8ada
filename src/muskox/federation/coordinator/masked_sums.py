"""The coordinator's side of secure aggregation. `masker.py` describes the stages."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from muskox.documents import Document
from muskox.federation.coordinator.reply_checks import BadReplyError, read_header, read_tensors
from muskox.federation.coordinator.site_pool import Broadcast, Replies, SitePool
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import ROWS, masker, primitives, quorum
from muskox.privacy.secure_aggregation.masker import Advert, Cohort, Founders, Label
from muskox.state import Tensors, layout, size
from muskox.training.codecs.change import VoidError, reading_sum

T = TypeVar("T")
Stalled = Callable[[Replies[Any]], None]
"""Called while a stage lacks its quorum, and no site is at work. It raises to stop the wait."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a cohort is asked to add up."""

    request: Callable[[str, Cohort], messages.Header]
    words: Tensors  # zeros, which the replies are added to
    check: Callable[[str, Packet], object] = lambda _, packet: read_header(
        packet, messages.AddUpReply
    )
    tensors: bytes = b""


class MaskedSum(Document):
    """All that it takes to unmask a sum's words."""

    label: Label
    founders: str  # their fingerprint
    masks: dict[str, str]  # each identity in the cohort, with its public mask key
    survivors: dict[str, str]  # the sites whose words are in the sum, with their identities
    panel: list[str]


def give_up(replies: Replies[Any]) -> None:
    if not replies.returning:
        raise VoidError("too few sites are there for it")


class MaskedSums:
    def __init__(
        self,
        sites: SitePool,
        run: str,
        peers: dict[str, str],
        min_sites: int,
        panels: dict[str, list[str]],
        keep_panels: Callable[[dict[str, list[str]]], None] = lambda panels: None,
    ) -> None:
        """`peers` are the founders' keys. `keep_panels` stores them, before any site signs."""
        self._sites, self.peers, self._panels, self._keep = sites, peers, panels, keep_panels
        self.founders = Founders(run, [*peers.values()], min_sites)
        self.faults: dict[str, BadReplyError] = {}

    def add_up(
        self, label: Label, asked: Collection[str], words: Tensors, **fields: Any
    ) -> Tensors:
        """The sum of counts that the sites have ready. It waits for no site that is gone."""

        def order(cohort: list[str], panel: list[str]) -> Order:
            if not panel:
                raise VoidError(
                    "a site that earlier counts were summed over is away, or too few have any"
                )
            return Order(
                request=lambda _, own: messages.AddUp(label=label, cohort=own, **fields),
                words=words,
            )

        return self.unmask(*self.collect(label, asked, order, give_up), give_up)

    def collect(
        self,
        label: Label,
        asked: Collection[str],
        make_order: Callable[[list[str], list[str]], Order],
        stalled: Stalled,
        *,
        has_counts: bool = True,
        least: int = 0,
    ) -> tuple[Tensors, MaskedSum]:
        """`make_order` gets the cohort and the panel. Nothing is signed, so it may be retried."""
        self.faults = {}
        adverts, boxes = self._exchange_keys(label, asked, stalled, least)
        keys = {site: adverts[site].identity for site in boxes}
        panel = self._choose_panel(label, adverts, boxes) if has_counts else []
        order = make_order([*boxes], panel)
        total, added, everyone = order.words, set[str](), [*keys.values()]
        if ROWS in total:
            total |= quorum.make_seats(total[ROWS], self.founders.count(everyone))

        def request(site: str) -> messages.Header:
            own, counted = keys[site], [keys[each] for each in panel]
            sealed = {keys[other]: each[own] for other, each in boxes.items() if own in each}
            return order.request(site, Cohort(sites=everyone, panel=counted, boxes=sealed))

        def read(site: str, packet: Packet) -> None:
            order.check(site, packet)
            if layout(words := read_tensors(packet).get("words", {})) != layout(total):
                raise BadReplyError("it is not the masked words that are due")
            if site not in added:
                added.add(site)
                for name, value in words.items():
                    total[name] += value

        adding = Broadcast(
            label=_describe(label),
            sites=lambda: boxes,
            request=request,
            read=read,
            tensors=order.tensors,
            reply_limit=size(total) + messages.SMALL_REPLY,
        )
        self._ask(adding, stalled, least)
        if not added.issuperset(panel):
            raise PanelLostError
        return total, MaskedSum(
            label=label,
            founders=self.founders.hash,
            masks={keys[site]: adverts[site].mask for site in boxes},
            survivors={site: keys[site] for site in sorted(added)},
            panel=panel,
        )

    def unmask(self, words: Tensors, summed: MaskedSum, stalled: Stalled) -> Tensors:
        """In place."""
        label, survivors, title = summed.label, summed.survivors, _describe(summed.label)
        if summed.panel and label.topic not in self._panels:
            self._panels = self._panels | {label.topic: summed.panel}
            self._keep(self._panels)
        founders = [site for site in survivors if site in self.peers]
        confirming = Broadcast(
            label=f"{title}, confirming",
            sites=lambda: founders,
            request=lambda _: messages.Confirm(label=label, survivors=[*survivors.values()]),
            read=lambda _, packet: read_header(packet, messages.ConfirmReply).signature,
        )
        confirmed = self._ask(confirming, stalled)
        signatures = {survivors[site]: signature for site, signature in confirmed.items()}
        unmasking = Broadcast(
            label=f"{title}, unmasking",
            sites=lambda: confirmed,
            request=lambda _: messages.Unmask(label=label, signatures=signatures),
            read=lambda _, packet: _read_shares(packet, summed.masks),
        )
        replies = [*self._ask(unmasking, stalled).items()][: self.founders.needed]
        revealed, terms = {survivors[s]: each.by_peer for s, each in replies}, replies[0][1].terms
        masks = masker.recover_masks(
            self.founders, summed.masks, {*survivors.values()}, revealed, terms
        )
        with reading_sum():
            primitives.apply_masks(words, masks)
        if ROWS in words:
            quorum.unlock_rows(words, self.founders.min_sites)
        return words

    def _exchange_keys(
        self, label: Label, asked: Collection[str], stalled: Stalled, least: int
    ) -> tuple[dict[str, Advert], dict[str, dict[str, str]]]:
        """Each site's public keys, and the shares that it has sealed for the founders."""
        owners = {key: site for site, key in self.peers.items()}

        def read(site: str, packet: Packet) -> Advert:
            advert = read_header(packet, Advert)
            if advert.identity != self.peers.get(site, advert.identity):
                raise BadReplyError("the site has another key than it began the run with")
            if not self.founders.is_signed(label, advert):
                raise BadReplyError("its signature is wrong")
            if {
                owners.setdefault(key, site)
                for key in (advert.identity, advert.channel, advert.mask)
            } != {site} or advert.channel == advert.mask:
                raise BadReplyError("it has the same key as another site")
            return advert

        founders = [*self.peers.values()] if label.step == "classes" else []
        advertising = Broadcast(
            label=f"{_describe(label)}, keys",
            sites=lambda: asked,
            request=lambda _: messages.Advertise(label=label, founders=founders),
            read=read,
        )
        adverts = self._ask(advertising, stalled, least)
        holders = {site: key for site, key in self.peers.items() if site in adverts}
        distributing = Broadcast(
            label=f"{_describe(label)}, shares",
            sites=lambda: adverts,
            request=lambda _: messages.Distribute(label=label, adverts=[*adverts.values()]),
            read=lambda site, p: (
                _read_shares(p, {*holders.values()} - {holders.get(site, "")}).by_peer
            ),
        )
        return adverts, self._ask(distributing, stalled, least)

    def _choose_panel(
        self, label: Label, adverts: dict[str, Advert], cohort: Collection[str]
    ) -> list[str]:
        """Empty where the topic's own is not all there."""
        panel = self._panels.get(label.topic) or [s for s in cohort if not adverts[s].abstains]
        keys = [adverts[site].identity for site in panel if site in cohort]
        is_sound = len(keys) == len(panel) and self.founders.is_panel(keys, adverts.values())
        return panel if is_sound else []

    def _ask(self, broadcast: Broadcast[T], stalled: Stalled, least: int = 0) -> dict[str, T]:
        def until(replies: Replies[T]) -> bool:
            if not (replies.has_quorum or replies.working):
                stalled(replies)
            return self._sites.is_complete(replies)

        needed = self.founders.needed
        asking = replace(
            broadcast, needed=lambda _: max(needed, least), founders=(self.peers, needed)
        )
        replies = self._sites.gather(asking, until)
        self.faults |= replies.faults
        return dict(sorted(replies.accepted.items()))


class PanelLostError(VoidError):
    def __init__(self) -> None:
        super().__init__("a site dropped out of it")


def _read_shares(packet: Packet, identities: Collection[str]) -> messages.SharesReply:
    found = read_header(packet, messages.SharesReply)
    if found.by_peer.keys() != set(identities):
        raise BadReplyError("it does not hold a share for each site")
    return found


def _describe(label: Label) -> str:
    titles = {"classes": "Comparing classes", "score": "Adding up the scores"}
    return (
        titles.get(label.step)
        or f"{'Scoring round' if label.step == 'point' else 'Round'} {label.round}"
    )
