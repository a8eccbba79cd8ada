"""After the last round: every site gets the model and scores it, and the results are written."""

import time
from collections.abc import Callable

from muskox import plugin_loader
from muskox.config import names
from muskox.documents import digest
from muskox.errors import some
from muskox.evaluation.runs import scorer
from muskox.events import note
from muskox.federation.coordinator import reply_checks
from muskox.federation.coordinator.remote_clients import RemoteClients
from muskox.federation.coordinator.site_pool import (
    GRACE_SECONDS,
    Broadcast,
    Replies,
    SitePool,
    majority,
)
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
        self.has_new = False  # whether any came after this process started

    def add(self, site: str, score: Evaluation | None) -> None:
        self.scores[site], self.has_new = score, True
        self.run.folder.save_site_scores(
            SiteScores(asked=self._asked, sizes=self._sizes, sites=self.scores)
        )


def deliver(
    sites: SitePool,
    clients: RemoteClients,
    deliveries: Deliveries,
    quorum: int | None,
    publish: Callable[[], object],
) -> None:
    """`publish` writes the results so far. It is called if some site keeps the others waiting."""
    state, report = deliveries.run.state, deliveries.run.folder.report
    published, last_news = False, time.monotonic()

    def undelivered() -> list[str]:
        return [site for site in sites.link.sites() if site not in deliveries.scores]

    def read(site: str, packet: Packet) -> None:
        nonlocal last_news
        reply = reply_checks.read_header(packet, messages.FinishReply)
        reply_checks.require_round(reply.round, state.round)
        reply_checks.require_sound_tallies(reply.score, len(deliveries.run.record.classes))
        deliveries.add(site, reply.score)
        note(f"{site} has the final model.")
        sites.dismiss(site)
        last_news = time.monotonic()

    def until(replies: Replies[None]) -> bool:
        nonlocal published
        invited, is_late = len(sites.link.sites()), replies.seconds >= sites.deadline
        if len(deliveries.scores) < min(invited, quorum or majority(invited)):
            return False
        if undelivered() and not published and (is_late or not replies.working):
            published = True
            publish()
            note(
                f"The results so far are in {report}. Waiting to give the model to "
                f"{some(undelivered())}; Ctrl-C stops that, and loses nothing."
            )
        # A suite can take hours, so a site that is at work has no deadline.
        if replies.working or (undelivered() and not is_late):
            return False
        quiet_for = time.monotonic() - last_news
        if sites.online():  # a site that never hears that it may leave waits for ever
            return quiet_for >= GRACE_SECONDS
        # Sites take a moment to find a coordinator that has restarted.
        return deliveries.has_new or quiet_for >= _MOMENT_SECONDS

    broadcast = Broadcast(
        label="The final model",
        sites=lambda: sorted({*undelivered(), *sites.online()}),
        request=lambda site: messages.Finish(round=state.round, counted=clients.counted(site)),
        read=read,
        tensors=messages.pack(weights=server_step.delivered(state)),
    )
    if undelivered():
        note("Sending the final model to the sites, which score it on their held-out images.")
    sites.gather(broadcast, until)
    if undelivered():
        note(
            f"The final model has not reached {some(undelivered())}. To deliver it, run this "
            "command again while `join` runs there."
        )
