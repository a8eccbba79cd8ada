"""Before round 1: the sites agree on classes, and their images settle what was left on `auto`.

It gives the settings that a simulation of the same folders would arrive at.
"""

import secrets
import statistics
from collections import Counter
from dataclasses import asdict, replace

from muskox.config import recipes
from muskox.config.settings import Settings
from muskox.config.values import AUTO, OWN, UNLABELLED
from muskox.data import class_names
from muskox.data.decoders import windowing
from muskox.data.images import Source, Survey
from muskox.data.request import TOGETHER, Request
from muskox.data.sources import open_source
from muskox.documents import digest
from muskox.errors import MuskoxError, some
from muskox.evaluation.runs.held_out import select_unseen
from muskox.events import note
from muskox.federation.coordinator import reply_checks, surveys
from muskox.federation.coordinator.site_pool import Broadcast, Replies, SitePool, majority
from muskox.federation.protocol import messages, run_config
from muskox.federation.protocol.messages import SurveyReply
from muskox.federation.transport.interface import Packet
from muskox.store.records import DataRecord, FederationRecord, Holdings, SurveyRecord
from muskox.store.run_folder import RunFolder
from muskox.training.setup.run_data import ClientCounts, DataLayout, RunData


class Agreement:
    """The coordinator's `DataProvider`. It is kept in `run.json`, so a restart needs no site."""

    def __init__(
        self,
        sites: SitePool,
        folder: RunFolder,
        given: Settings,
        quorum: int | None,
        own: str | None,
    ) -> None:
        """`own` names test images of the coordinator's own, which then give the headline."""
        self._sites, self._folder, self._given, self._quorum = sites, folder, given, quorum
        self._stored = folder.record()
        self._test_images = None if own is None else open_test_images(own, given)

    def survey(self) -> Survey:
        if self._stored and self._stored.federation and self._stored.federation.survey:
            return Survey(**dict(self._stored.federation.survey))
        self._surveys, self._is_closed = surveys.gather(self._sites, self._given, self._needed)
        doubt = windowing.describe_depths({site: s.window for site, s in self._surveys.items()})
        if doubt and self._given.data.window == AUTO:
            raise MuskoxError(doubt)
        return _combine_surveys(list(self._surveys.values()))

    def provide(self, layout: DataLayout) -> RunData:
        if (stored := self._stored) and stored.federation:
            classes, data, agreed = stored.classes, stored.data, stored.federation
            self._sites.holdings = dict(agreed.holdings or {})
        else:
            request = messages.Describe(config=run_config.share(layout.settings, self._given))
            held = self._gather_holdings(request)
            self._sites.holdings = held = dict(sorted(held.items()))
            survey = replace(_combine_surveys(list(self._surveys.values())), sites=len(held))
            agreed = FederationRecord(
                run=secrets.token_hex(8),
                survey=SurveyRecord(**asdict(survey)),
                training_images=sum(each.train for each in held.values()),
                holdings=dict(held),
                peers=_list_peers(held) if self._given.privacy.secure_aggregation else None,
            )
            classes, data = _agree_on_classes(held, layout), data_record(agreed, list(held))
        assert agreed.survey is not None
        count = ClientCounts(agreed.survey.sites, agreed.training_images or 0, agreed.survey.sites)
        run_data = RunData(classes=classes, count=count, record=data, federation=agreed)
        if self._test_images:
            name, source = self._test_images
            own = select_unseen(self._folder, name, layout.load(source), classes)
            return replace(run_data, held_out={layout.settings.evaluation.on: own})
        return run_data

    def _gather_holdings(self, request: messages.Describe) -> dict[str, Holdings]:
        """A site that was surveyed is waited for, since its classes cannot be added later."""
        sites, surveyed = self._sites, set(self._surveys)
        is_masked = self._given.privacy.secure_aggregation

        def read(site: str, packet: Packet) -> Holdings:
            if not (found := reply_checks.read_holdings(packet)).identity and is_masked:
                raise reply_checks.BadReplyError("it has no key to mask with")
            return found

        def until(replies: Replies[Holdings]) -> bool:
            # Decoding a large folder may take longer than any round, so that has no deadline.
            if replies.working or surveyed & replies.returning:
                return False
            is_late = replies.seconds >= sites.deadline
            return replies.has_quorum and (is_late or surveyed.isdisjoint(replies.missing))

        broadcast = Broadcast(
            label="Reading the images",
            sites=self._surveys.keys if self._is_closed else sites.link.sites,
            request=lambda site: request,
            read=read,
            needed=lambda count: self._needed(len(sites.link.sites())),
        )
        replies = sites.gather(broadcast, until)
        if missing := [site for site in sites.link.sites() if site not in replies.accepted]:
            later = (
                "A masked run cannot take a site later"
                if is_masked
                else "A site can join later, but it cannot add classes"
            )
            note(f"Starting without {some(missing)}. {later}.")
        return replies.accepted

    def _needed(self, invited: int) -> int:
        return max(fewest_sites(self._given, self._quorum)[0], self._quorum or majority(invited))


def open_test_images(typed: str, given: Settings) -> tuple[str, Source]:
    name = recipes.load(None, {"data.source": typed}).data.source
    return name, open_source(name, replace(Request.from_settings(given), split=TOGETHER))


def data_record(agreed: FederationRecord, members: list[str]) -> DataRecord:
    """The counts by class stay at the sites."""
    held = (agreed.holdings or {}).values()
    parts = {p: sum(getattr(each, p) for each in held) for p in ("train", "validation", "test")}
    totals = {"fingerprint": digest(agreed.run), "images": sum(parts.values()), "sites": members}
    return DataRecord.model_validate(parts | totals)


def fewest_sites(settings: Settings, quorum: int | None) -> tuple[int, str]:
    """How many sites these settings need, and the one that needs them."""
    schedule, corruption = settings.schedule, settings.corruption
    needs = {
        "training": 1,
        "--quorum": quorum,
        "privacy.min_sites": settings.privacy.min_sites * settings.privacy.secure_aggregation,
        "schedule.sampled": schedule.sampled,
        "schedule.n_a": schedule.n_a,
        "corruption.clients": corruption.clients * (corruption.kind != "none"),
    }
    counts = {cause: count for cause, count in needs.items() if isinstance(count, int)}
    cause = max(counts, key=lambda cause: counts[cause])
    return counts[cause], cause


def _list_peers(holdings: dict[str, Holdings]) -> dict[str, str]:
    peers = {site: each.identity or "" for site, each in holdings.items()}
    if len(set(peers.values())) < len(peers):
        raise MuskoxError("Two sites have the same key. Give each a --state folder of its own.")
    return peers


def _combine_surveys(found: list[SurveyReply]) -> Survey:
    height, width = (int(statistics.median(s.size[axis] for s in found)) for axis in (0, 1))
    uniform = all(each.uniform and each.size == (height, width) for each in found)
    windows = [s.window for s in found if s.window and s.window[0] < s.window[1]]
    window = windowing.choose([windowing.Extremes(w[:2], w, OWN in w, True) for w in windows])
    channels = max(each.channels for each in found)
    return Survey(channels, (height, width), uniform, len(found), window)


def _agree_on_classes(holdings: dict[str, Holdings], layout: DataLayout) -> list[str]:
    classes = sorted({name for each in holdings.values() for name in each.classes})
    classes = layout.classes(
        class_names.sort_classes(class_names.merge_spellings(classes).values())
    )
    classes = class_names.strip_aliases(layout.settings.data.classes) or classes
    if len(classes) < 2 and classes != [UNLABELLED]:
        raise MuskoxError(
            f"The sites hold one class between them, '{classes[0]}'. A classifier needs two or "
            "more: add a class folder at a site, or invite another site."
        )
    if len(classes) > messages.MOST_CLASSES:
        raise MuskoxError(
            f"The sites hold {len(classes):,} classes, and the limit is {messages.MOST_CLASSES:,}."
        )
    if not layout.settings.data.classes:
        class_names.refuse_look_alikes([Counter(each.classes) for each in holdings.values()])
    return classes
