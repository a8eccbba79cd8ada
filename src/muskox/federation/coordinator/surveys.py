"""The first requests: what the sites' images are like, and which classes they have in common."""

import time
from collections.abc import Callable

import torch

from muskox.config.settings import Settings
from muskox.errors import MuskoxError
from muskox.events import note
from muskox.federation.coordinator import reply_checks
from muskox.federation.coordinator.masked_sums import MaskedSums
from muskox.federation.coordinator.site_pool import Broadcast, Replies, SitePool
from muskox.federation.protocol import messages, run_config
from muskox.federation.protocol.messages import SurveyReply
from muskox.privacy.secure_aggregation import quorum
from muskox.privacy.secure_aggregation.masker import Label
from muskox.training.codecs.change import VoidError, reading_sum

Needed = Callable[[int], int]  # the quorum, from the number of sites that are invited
Compared = list[tuple[list[str], list[str]]]  # see `quorum.unlock_names`

_MOST_TRIES = 4
_REMEDY = "List the classes with --set data.classes=NAME,NAME"


def gather(
    sites: SitePool, given: Settings, needed: Needed
) -> tuple[dict[str, SurveyReply], Compared | None]:
    """The surveys, and the classes if they were compared, after which no site may add any."""
    for _ in range(_MOST_TRIES):
        surveys = _survey(
            sites, messages.SurveyImages(config=run_config.share(given, given)), needed
        )
        peers = list_peers({site: each.identity for site, each in surveys.items()})
        if len(surveys) < 2 or not (room := max(each.room for each in surveys.values())):
            return surveys, None
        if room * len(peers) > messages.MOST_COMPARED:
            raise MuskoxError(f"There are too many sites and classes to compare. {_REMEDY}.")
        sums = MaskedSums(sites, "classes", peers, 2, {"classes": [*peers]})
        words = {"names": torch.zeros(len(peers), room, quorum.NAME_WORDS, dtype=torch.long)}
        try:
            total = sums.add_up(Label(step="classes"), peers, words, room=room)
            with reading_sum():
                return surveys, quorum.unlock_names(total["names"])
        except VoidError as cause:
            note(f"Comparing the classes failed, because {cause}.")
    raise MuskoxError(
        f"The sites could not compare their classes. {_REMEDY}. A site compares them with one set "
        "of sites only, until its owner runs join with --new-run."
    )


def list_peers(keys: dict[str, str]) -> dict[str, str]:
    if len(set(keys.values())) < len(keys):
        raise MuskoxError("Two sites have the same key. Give each a --state folder of its own.")
    return keys


def _survey(
    sites: SitePool, request: messages.SurveyImages, needed: Needed
) -> dict[str, SurveyReply]:
    """People start their sites hours apart, so the deadline runs from when there is a quorum."""
    since: float | None = None

    def until(replies: Replies[SurveyReply]) -> bool:
        nonlocal since
        if not replies.has_quorum:
            since = None
            return False
        if since is None:
            since = time.monotonic()
        return not replies.missing or time.monotonic() - since >= sites.deadline

    broadcast = Broadcast(
        label="Before round 1",
        sites=sites.link.sites,
        request=lambda site: request,
        read=lambda site, packet: reply_checks.read_header(packet, SurveyReply),
        needed=needed,
    )
    return dict(sorted(sites.gather(broadcast, until).accepted.items()))
