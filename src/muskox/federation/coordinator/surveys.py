"""The first question: what the sites' images are like, and whether their classes meet."""

import secrets
import time
from collections.abc import Callable

from muskox.config.settings import Settings
from muskox.errors import some
from muskox.events import note
from muskox.federation.coordinator import replies
from muskox.federation.coordinator.polls import Poll, Question, Sites
from muskox.federation.protocol import messages, terms
from muskox.federation.protocol.messages import Surveyed
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import set_intersection

Needed = Callable[[int], int]  # the quorum, from the number of sites that are invited


def gather(sites: Sites, given: Settings, needed: Needed) -> tuple[dict[str, Surveyed], bool]:
    """With whether their classes were compared, after which no other site may add any."""
    while True:
        order = messages.Look(terms=terms.outgoing(given, given), salt=secrets.token_hex(16))
        surveys = _looks(sites, order, needed)
        if sum(bool(each.blinded) for each in surveys.values()) < 2:
            return surveys, False
        compared, apart = _compared(sites, order.salt, surveys)
        if apart := [site for site in apart if not surveys[site].names_its_classes]:
            note(
                f"{some(apart)}: no class in common with any other site, so none was sent. If that "
                "is meant, list the classes in data.classes."
            )
        for site in apart:
            sites.dismiss(site, messages.Apart())
        _wait_for_leavers(sites, apart)
        kept = {site: surveys[site] for site in compared if site not in apart}
        if len(kept) >= needed(len(sites.link.sites())):
            return kept, True


def _looks(sites: Sites, order: messages.Look, needed: Needed) -> dict[str, Surveyed]:
    """People start their sites hours apart, so the deadline runs from when there is a quorum."""
    since: float | None = None

    def until(poll: Poll[Surveyed]) -> bool:
        nonlocal since
        if not poll.has_quorum:
            since = None
            return False
        if since is None:
            since = time.monotonic()
        return not poll.missing or time.monotonic() - since >= sites.deadline

    def read(site: str, packet: Packet) -> Surveyed:
        survey = replies.header(packet, Surveyed)
        if not all(set_intersection.is_point(point) for point in survey.blinded):
            raise replies.BadReplyError("its blinded classes are absurd")
        return survey

    question = Question(
        label="Before round 1",
        sites=sites.link.sites,
        order=lambda site: order,
        read=read,
        needed=needed,
    )
    return sites.gather(question, until).answers


def _compared(sites: Sites, salt: str, surveys: dict[str, Surveyed]) -> tuple[list[str], list[str]]:
    """The sites that answered, and those of them that share no class."""
    points = b"".join(bytes.fromhex(point) for each in surveys.values() for point in each.blinded)

    def read(site: str, packet: Packet) -> bytes:
        replies.header(packet, messages.Compared)
        if len(packet.tensors) != len(points):
            raise replies.BadReplyError("it does not hold each blinded class")
        return packet.tensors

    def until(poll: Poll[bytes]) -> bool:
        """A site that dropped out is waited for, since its classes cannot be added later."""
        is_over = not poll.missing or poll.seconds >= sites.deadline
        return is_over and not (poll.working or poll.returning)

    question = Question(
        label="Comparing classes",
        sites=lambda: surveys,
        order=lambda site: messages.Compare(salt=salt),
        read=read,
        tensors=points,
        reply_limit=len(points) + messages.SMALL_REPLY,
    )
    answers = sites.gather(question, until).answers
    counts = {site: len(each.blinded) for site, each in surveys.items()}
    return list(answers), set_intersection.apart(counts, answers)


def _wait_for_leavers(sites: Sites, leavers: list[str]) -> None:
    """A new order would take the place of the one that tells them why."""
    end = time.monotonic() + min(sites.deadline, 10)
    while time.monotonic() < end and any(
        each.session for site, each in sites.link.sites().items() if site in leavers
    ):
        sites.link.receive(0.25)
