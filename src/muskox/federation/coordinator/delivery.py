"""After the last round: every site gets the model and scores it, and the results are written."""

import time
from collections.abc import Callable

from muskox import plugin_loader
from muskox.config import names
from muskox.documents import digest
from muskox.errors import some
from muskox.evaluation.runs import scorer
from muskox.events import note
from muskox.federation.coordinator import replies
from muskox.federation.coordinator.fleet import Fleet
from muskox.federation.coordinator.polls import GRACE_SECONDS, Poll, Question, Sites, majority
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.store.evaluations import Evaluation, SiteScores
from muskox.training import server_step
from muskox.training.run import TrainingRun

_MOMENT_SECONDS = 3


class Deliveries:
    """The sites that have the final model, with their scores.

    It is on disk, because a site leaves for good once it has been told that it may.
    """

    def __init__(self, run: TrainingRun) -> None:
        self.run, options = run, run.settings.evaluation
        code = plugin_loader.digests(
            n for n in options.attacks if names.is_plugin(names.SCORING, n)
        )
        self._asked = digest([run.settings.rounds, options.asked() | code])
        # These follow `attack`, which may change on a resume where the method ignores it.
        self._sizes = scorer.threat_of(run.settings).eps, scorer.stride_of(run.settings)
        kept = run.folder.site_scores()
        is_current = kept and kept.asked == self._asked and kept.sizes in (None, self._sizes)
        self.scores = dict(kept.sites) if kept and is_current else {}
        self.is_news = False  # whether any came after this process started

    def add(self, site: str, score: Evaluation | None) -> None:
        self.scores[site], self.is_news = score, True
        self.run.folder.save_site_scores(
            SiteScores(asked=self._asked, sizes=self._sizes, sites=self.scores)
        )


def deliver(
    sites: Sites,
    fleet: Fleet,
    deliveries: Deliveries,
    quorum: int | None,
    publish: Callable[[], object],
) -> None:
    """`publish` writes the results so far. It is called if some site keeps the others waiting."""
    state, report = deliveries.run.state, deliveries.run.folder.report
    published, last_news = False, time.monotonic()

    def lacking() -> list[str]:
        return [site for site in sites.link.sites() if site not in deliveries.scores]

    def online() -> list[str]:
        return [site for site, presence in sites.link.sites().items() if presence.session]

    def read(site: str, packet: Packet) -> None:
        nonlocal last_news
        reply = replies.header(packet, messages.Finished)
        replies.require_round(reply.round, state.round)
        replies.require_sound_tallies(reply.score, len(deliveries.run.record.classes))
        deliveries.add(site, reply.score)
        note(f"{site} has the final model.")
        sites.dismiss(site)
        last_news = time.monotonic()

    def until(poll: Poll[None]) -> bool:
        nonlocal published
        invited, is_late = len(sites.link.sites()), poll.seconds >= sites.deadline
        if len(deliveries.scores) < min(invited, quorum or majority(invited)):
            return False
        if lacking() and not published and (is_late or not poll.working):
            published = True
            publish()
            note(
                f"The results so far are in {report}. Waiting to give the model to "
                f"{some(lacking())}; Ctrl-C stops that, and loses nothing."
            )
        # A suite can take hours, so a site that is at work has no deadline.
        if poll.working or (lacking() and not is_late):
            return False
        quiet_for = time.monotonic() - last_news
        if online():  # a site that never hears that it may leave waits for ever
            return quiet_for >= GRACE_SECONDS
        # Sites take a moment to find a coordinator that has restarted.
        return deliveries.is_news or quiet_for >= _MOMENT_SECONDS

    question = Question(
        label="The final model",
        sites=lambda: sorted({*lacking(), *online()}),
        order=lambda site: messages.Finish(round=state.round, counted=fleet.counted(site)),
        read=read,
        tensors=messages.pack(weights=server_step.delivered(state)),
    )
    if lacking():
        note("Sending the final model to the sites, which score it on their held-out images.")
    sites.gather(question, until)
    if lacking():
        note(
            f"The final model has not reached {some(lacking())}. To deliver it, run this command "
            "again while `join` runs there."
        )
