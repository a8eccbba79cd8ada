"""The first request: what the sites' images are like, and whether their classes meet."""

import secrets
import time
from collections.abc import Callable

from muskox.config.settings import Settings
from muskox.errors import some
from muskox.events import note
from muskox.federation.coordinator import reply_checks
from muskox.federation.coordinator.site_pool import Broadcast, Replies, SitePool
from muskox.federation.protocol import messages, run_config
from muskox.federation.protocol.messages import SurveyReply
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import set_intersection

Needed = Callable[[int], int]  # the quorum, from the number of sites that are invited


def gather(sites: SitePool, given: Settings, needed: Needed) -> tuple[dict[str, SurveyReply], bool]:
    """The surveys, and whether the classes were compared, after which no site may add any."""
    while True:
        request = messages.SurveyImages(
            config=run_config.share(given, given), salt=secrets.token_hex(16)
        )
        surveys = _survey(sites, request, needed)
        if sum(bool(each.blinded) for each in surveys.values()) < 2:
            return surveys, False
        compared, isolated = _compare_classes(sites, request.salt, surveys)
        if isolated := [site for site in isolated if not surveys[site].names_its_classes]:
            note(
                f"{some(isolated)}: no class in common with any other site, so none was sent. If "
                "that is meant, list the classes in data.classes."
            )
            sites.link.send(dict.fromkeys(isolated, messages.NoCommonClass().encode()), b"", 0)
        _wait_for_leavers(sites, isolated)
        kept = {site: surveys[site] for site in compared if site not in isolated}
        if len(kept) >= needed(len(sites.link.sites())):
            return kept, True


def _survey(
    sites: SitePool, request: messages.SurveyImages, needed: Needed
) -> dict[str, SurveyReply]:
    """People start their sites hours isolated, so the deadline runs from when there is a quorum."""
    since: float | None = None

    def until(replies: Replies[SurveyReply]) -> bool:
        nonlocal since
        if not replies.has_quorum:
            since = None
            return False
        if since is None:
            since = time.monotonic()
        return not replies.missing or time.monotonic() - since >= sites.deadline

    def read(site: str, packet: Packet) -> SurveyReply:
        survey = reply_checks.read_header(packet, SurveyReply)
        if not all(set_intersection.is_point(point) for point in survey.blinded):
            raise reply_checks.BadReplyError("its blinded classes are absurd")
        return survey

    broadcast = Broadcast(
        label="Before round 1",
        sites=sites.link.sites,
        request=lambda site: request,
        read=read,
        needed=needed,
    )
    return sites.gather(broadcast, until).accepted


def _compare_classes(
    sites: SitePool, salt: str, surveys: dict[str, SurveyReply]
) -> tuple[list[str], list[str]]:
    """The sites that answered, and those of them that share no class."""
    points = b"".join(bytes.fromhex(point) for each in surveys.values() for point in each.blinded)

    def read(site: str, packet: Packet) -> bytes:
        reply_checks.read_header(packet, messages.CompareReply)
        if len(packet.tensors) != len(points):
            raise reply_checks.BadReplyError("it does not hold each blinded class")
        return packet.tensors

    def until(replies: Replies[bytes]) -> bool:
        """A site that dropped out is waited for, since its classes cannot be added later."""
        is_over = not replies.missing or replies.seconds >= sites.deadline
        return is_over and not (replies.working or replies.returning)

    broadcast = Broadcast(
        label="Comparing classes",
        sites=lambda: surveys,
        request=lambda site: messages.CompareClasses(salt=salt),
        read=read,
        tensors=points,
        reply_limit=len(points) + messages.SMALL_REPLY,
    )
    answers = sites.gather(broadcast, until).accepted
    counts = {site: len(each.blinded) for site, each in surveys.items()}
    return list(answers), set_intersection.find_isolated(counts, answers)


def _wait_for_leavers(sites: SitePool, leavers: list[str]) -> None:
    """A new request would take the place of the one that tells them why."""
    end = time.monotonic() + min(sites.deadline, 10)
    while time.monotonic() < end and sites.online().intersection(leavers):
        sites.link.receive(0.25)
