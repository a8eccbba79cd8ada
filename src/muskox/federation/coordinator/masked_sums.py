"""The coordinator's side of secure aggregation. `masker.py` describes the stages."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from muskox.documents import Document
from muskox.federation.coordinator.reply_checks import BadReplyError, read_header, read_tensors
from muskox.federation.coordinator.site_pool import Broadcast, SitePool
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import ROWS, primitives, quorum
from muskox.privacy.secure_aggregation.rules import Advert, Cohort, Founders, Label
from muskox.state import Tensors, layout, size
from muskox.training.codecs.change import VoidError, reading_sum

T = TypeVar("T")
_NO_SHARE = "it does not hold a share for each site"
_TITLES = {
    "classes": "Comparing classes",
    "point": "Scoring round {}",
    "score": "Adding up the scores",
}


class PanelLostError(VoidError):
    pass


class MaskedSum(Document):
    """All that it takes to unmask a sum's words."""

    label: Label
    founders: str  # their fingerprint
    masks: dict[str, str]  # each identity in the cohort, with its public mask key
    survivors: dict[str, str]  # the sites whose words are in the sum, with their identities
    panel: list[str]


@dataclass(frozen=True)
class Keys:
    """Of one attempt at a sum."""

    label: Label
    adverts: dict[str, Advert]
    boxes: dict[str, dict[str, str]]  # the cohort, with the shares that each has sealed
    sessions: dict[str, str | None] = field(default_factory=dict)  # if it was made ahead

    @property
    def identities(self) -> dict[str, str]:
        return {site: self.adverts[site].identity for site in self.boxes}


@dataclass
class MaskedSums:
    sites: SitePool
    peers: dict[str, str]  # the founders' keys, by name
    founders: Founders
    panels: dict[str, list[str]]
    keep_panels: Callable[[], None] = lambda: None  # called before any site signs for a new one
    _ahead: dict[Label, Keys] = field(default_factory=dict)  # the next round's, until it uses them

    def add_up(
        self, label: Label, asked: Collection[str], words: Tensors, **fields: Any
    ) -> Tensors:
        """The sum of counts that the sites have ready. It waits for no site that is gone."""

        def give_up(broadcast: Broadcast[Any]) -> None:
            if not broadcast.returning:
                raise VoidError("too few sites are there for it")

        adding = Broadcast(
            label=_TITLES[label.step].format(label.round),
            sites=lambda: asked,
            request=lambda _: messages.AddUp(label=label, **fields),
            read=lambda _, packet: read_header(packet, messages.AddUpReply),
            stalled=give_up,
        )
        if not (panel := self.choose_panel(keys := self.exchange_keys(label, adding))):
            raise VoidError(
                "a site that earlier counts were summed over is away, or too few have any"
            )
        return self.unmask(words, self.collect(keys, panel, adding, words), adding)

    def exchange_keys(self, label: Label, adding: Broadcast[Any]) -> Keys:
        """Those that were made ahead serve once, if no site has since come, gone or restarted."""
        ahead = self._ahead.pop(label, None)
        if ahead and ahead.sessions == self._list_sessions(adding.sites()):
            return ahead
        founders = [*self.peers.values()] if label.step == "classes" else []
        check = self._make_check(label)
        adverts = self._ask(
            adding,
            ", keys",
            adding.sites(),
            lambda _: messages.Advertise(label=label, founders=founders),
            lambda site, packet: check(site, read_header(packet, Advert)),
        )

        def read(site: str, packet: Packet) -> dict[str, str]:
            boxes = read_header(packet, messages.DistributeReply).boxes
            return self._check_boxes(site, boxes, adverts)

        request = messages.Distribute(label=label, adverts=[*adverts.values()])
        return Keys(label, adverts, self._ask(adding, ", shares", adverts, lambda _: request, read))

    def choose_panel(self, keys: Keys) -> list[str]:
        """Empty where the topic's own is not all there."""
        willing = [site for site in keys.boxes if not keys.adverts[site].abstains]
        panel = self.panels.get(self.founders.topic(keys.label)) or willing
        there = [key for site, key in keys.identities.items() if site in panel]
        is_sound = len(there) == len(panel) and self.founders.is_panel(there, keys.adverts.values())
        return panel if is_sound else []

    def collect(
        self, keys: Keys, panel: list[str], adding: Broadcast[Any], total: Tensors
    ) -> MaskedSum:
        """Sends `adding` with each site's cohort, and adds the words of the replies to `total`.

        Nothing is signed, so this may be tried again.
        """
        cohort, added = keys.identities, set[str]()
        if ROWS in total:
            total |= quorum.make_seats(total[ROWS], self.founders.count(cohort.values()))

        def request(site: str) -> messages.Header:
            own, counted = cohort[site], [cohort[each] for each in panel]
            sealed = {cohort[other]: each[own] for other, each in keys.boxes.items() if own in each}
            told = Cohort(sites=[*cohort.values()], panel=counted, boxes=sealed)
            return adding.request(site).changed(cohort=told)

        def read(site: str, packet: Packet) -> None:
            adding.read(site, packet)
            if layout(words := read_tensors(packet).get("words", {})) != layout(total):
                raise BadReplyError("it is not the masked words that are due")
            for name, value in words.items() if site not in added else ():
                total[name] += value
            added.add(site)

        limit = size(total) + messages.SMALL_REPLY
        self._ask(adding, "", cohort, request, read, tensors=adding.tensors, reply_limit=limit)
        if not added.issuperset(panel):
            raise PanelLostError("a site dropped out of it")
        return MaskedSum(
            label=keys.label,
            founders=self.founders.hash,
            masks={key: keys.adverts[site].mask for site, key in cohort.items()},
            survivors={site: cohort[site] for site in sorted(added)},
            panel=panel,
        )

    def unmask(
        self, words: Tensors, summed: MaskedSum, adding: Broadcast[Any], goes_on: bool = False
    ) -> Tensors:
        """In place. If the run `goes_on`, the same requests exchange the next round's keys."""
        label, survivors = summed.label, summed.survivors
        if summed.panel and (topic := self.founders.topic(label)) not in self.panels:
            self.panels[topic] = summed.panel
            self.keep_panels()
        sessions, following = self._list_sessions(survivors), label.changed(round=label.round + 1)
        confirm = messages.Confirm(label=label, survivors=[*survivors.values()], goes_on=goes_on)
        signers = [site for site in survivors if site in self.peers]
        confirmed = self._ask(adding, ", confirming", signers, lambda _: confirm, _read_signature)
        signatures = {survivors[site]: reply.signature for site, reply in confirmed.items()}
        adverts, check = dict[str, Advert](), self._make_check(following)
        with suppress(BadReplyError):  # the next round then asks again, and names the site
            adverts = {site: check(site, reply.advert) for site, reply in confirmed.items()}

        def read(site: str, packet: Packet) -> messages.UnmaskReply:
            reply = read_header(packet, messages.UnmaskReply)
            if reply.shares.keys() != summed.masks.keys():
                raise BadReplyError(_NO_SHARE)
            return reply

        unmask = messages.Unmask(label=label, signatures=signatures, adverts=[*adverts.values()])
        replies = self._ask(adding, ", unmasking", confirmed, lambda _: unmask, read)
        if adverts and replies.keys() == survivors.keys():
            with suppress(BadReplyError):
                boxes = {s: self._check_boxes(s, replies[s].boxes, adverts) for s in replies}
                self._ahead = {following: Keys(following, adverts, boxes, sessions)}
        revealed = {survivors[site]: reply.shares for site, reply in replies.items()}
        terms = next(iter(replies.values())).terms
        masks = self.founders.recover_masks(summed.masks, {*survivors.values()}, revealed, terms)
        with reading_sum():
            primitives.apply_masks(words, masks)
        if ROWS in words:
            quorum.unlock_rows(words, self.founders.privacy.min_sites)
        return words

    def _list_sessions(self, sites: Collection[str]) -> dict[str, str | None]:
        return {
            name: each.session for name, each in self.sites.link.sites().items() if name in sites
        }

    def _make_check(self, label: Label) -> Callable[[str, Advert | None], Advert]:
        owners = {key: site for site, key in self.peers.items()}

        def check(site: str, advert: Advert | None) -> Advert:
            if advert and advert.identity != self.peers.get(site, advert.identity):
                raise BadReplyError("the site has another key than it began the run with")
            if not (advert and self.founders.is_signed(label, advert)):
                raise BadReplyError("its signature is wrong")
            keys = advert.identity, advert.channel, advert.mask
            if {owners.setdefault(key, site) for key in keys} != {site} or len({*keys}) < 3:
                raise BadReplyError("it has the same key as another site")
            return advert

        return check

    def _check_boxes(
        self, site: str, boxes: dict[str, str] | None, adverts: dict[str, Advert]
    ) -> dict[str, str]:
        holders = {key for other, key in self.peers.items() if other in adverts and other != site}
        if boxes is None or boxes.keys() != holders:
            raise BadReplyError(_NO_SHARE)
        return boxes

    def _ask(
        self,
        adding: Broadcast[Any],
        stage: str,
        sites: Collection[str],
        request: Callable[[str], messages.Header],
        read: Callable[[str, Packet], T],
        **fields: Any,
    ) -> dict[str, T]:
        """One stage of a sum. It waits as `adding` does, and for enough founders too."""
        needed = self.founders.needed
        asking = Broadcast(
            label=adding.label + stage, sites=lambda: sites, request=request, read=read
        )
        fields |= {"founders": (self.peers, needed), "stalled": adding.stalled}
        fields["quorum"] = lambda asked: max(needed, adding.quorum(asked))
        return self.sites.gather(replace(asking, **fields))


def _read_signature(site: str, packet: Packet) -> messages.ConfirmReply:
    return read_header(packet, messages.ConfirmReply)
