"""`muskox federation join`: one long-lived process that carries out the coordinator's orders."""

import hashlib
import json
import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from muskox import extras, machine
from muskox.config import keys, recipes
from muskox.config.recipes import Recipe
from muskox.config.settings import Settings
from muskox.errors import MuskoxError, first_line, some
from muskox.events import note
from muskox.federation import audit
from muskox.federation.enrolment.invitation import Invitation
from muskox.federation.protocol import messages, terms
from muskox.federation.site import order_checks
from muskox.federation.site.policy import Policy
from muskox.federation.site.say import Say
from muskox.federation.site.site_folder import SiteFolder
from muskox.federation.site.site_images import SiteDataProvider, SiteImages, declared
from muskox.federation.site.site_run import SiteRun
from muskox.federation.transport.flower.node import Node
from muskox.federation.transport.interface import Packet
from muskox.privacy.accountant import Accountant, OverBudgetError
from muskox.privacy.secure_aggregation import primitives, set_intersection
from muskox.privacy.secure_aggregation.masker import BrokenProtocolError, Masker, StaleError
from muskox.store.run_folder import RunFolder
from muskox.training.codecs.fixed_point import TooLargeError
from muskox.training.run import TrainingRun

PATIENCE_SECONDS = 30  # for a coordinator that has gone, once the run has ended
_REFUSALS = (terms.RefusedSettingsError, BrokenProtocolError, OverBudgetError)
_SITTING_OUT: dict[type[Exception], tuple[messages.Failed, str]] = {
    StaleError: (messages.Failed(failed="stale"), "it is not in that attempt"),
    TooLargeError: (messages.Failed(failed="diverged"), "its own update is absurdly large"),
    OverBudgetError: (messages.Failed(failed="budget"), "its privacy budget is spent"),
}
_OWN = (*terms.OF_THE_MACHINE, *terms.OF_THE_SITE, terms.CLASSES)


@dataclass(frozen=True, kw_only=True)
class Stance:
    """What the person at a site has chosen."""

    own: keys.Flat = field(default_factory=dict)  # settings
    policy: Policy = field(default_factory=Policy)
    is_new: bool = False  # it may leave the run that it is in


def join(invitation: Invitation, site: "Site") -> RunFolder:
    """Returns once the site has the final model, and the coordinator its score."""
    with closing(site), closing(Node(invitation)) as node:
        note(f"Joining as {invitation.site}. Its audit log and budget are in {site.home.path}.")
        while not site.finished:
            packet = node.receive(math.inf if site.say.ended is None else PATIENCE_SECONDS)
            if packet is None:
                assert site.say.ended is not None
                note(
                    "The run has ended, and its coordinator has gone. --new-run waits for another."
                )
                site.say.leave()
                return RunFolder(site.say.ended)
            try:
                reply = site.answer(packet)
            except Exception as error:
                node.reply(site.failure(packet, error))
                raise
            if reply:
                node.reply(reply)
        return site.finished


class Site:
    def __init__(
        self, name: str, data: str, out: Path | None, home: SiteFolder, stance: Stance
    ) -> None:
        if others := sorted(stance.own.keys() - {*_OWN, terms.LABELLED}):
            raise MuskoxError(
                f"The coordinator sets {some(others)}. A site sets {', '.join(_OWN)}."
            )
        own = recipes.anchored(dict(stance.own), Path())
        machine.device((chosen := keys.build(own)).device)
        if chosen.report.tensorboard:
            extras.require("tensorboard")
        self._name, self._out, self.home = name, out, home
        own |= {"data.source": data, "data.split": "iid"}
        self.say = Say(home, stance.policy, own, out, is_new=stance.is_new)
        if out is not None:
            with RunFolder(out).locked():
                if (record := RunFolder(out).record()) and record.site != name:
                    raise MuskoxError(f"{out} holds another run. Choose another --out.")
        note(f"Looking through the images in {data}.")
        self.images, self._stack = SiteImages(data, chosen), ExitStack()
        self._run: tuple[SiteDataProvider, SiteRun] | None = None
        self._preparation = ""  # a hash of the settings and the frozen weights
        self.finished: RunFolder | None = None  # set once the site may leave

    def close(self) -> None:
        self._run = None
        self._stack.close()

    def answer(self, packet: Packet) -> Packet | None:
        sizes = audit.measured(header=packet.header, tensors=packet.tensors)
        self.home.audit.add("asked", **audit.kind_of(packet.header), **sizes)
        try:
            order = messages.ORDERS.validate_json(packet.header)
        except ValidationError:
            raise terms.RefusedSettingsError(
                "Refused an order that is not one of muskox's."
            ) from None
        try:
            reply = self._before_a_run(order, packet) or self._in_a_run(order, packet)
        except (StaleError, TooLargeError, OverBudgetError) as error:
            if isinstance(order, messages.Prepare):
                raise
            failed, reason = _SITTING_OUT[type(error)]
            detail = f" {error}" * isinstance(error, OverBudgetError)
            note(f"Sitting this round out, since {reason}.{detail}")
            self.home.audit.add("refused", **audit.kind_of(packet.header), reason=reason)
            reply = Packet(failed.encode())
        return reply and self._sent(packet, reply)

    def failure(self, packet: Packet, error: Exception) -> Packet:
        is_refusal = isinstance(error, _REFUSALS)
        kind, reason = audit.kind_of(packet.header), first_line(error)
        self.home.audit.add("refused" if is_refusal else "failed", **kind, reason=reason)
        failed = messages.Failed(failed="settings" if is_refusal else "error")
        return self._sent(packet, Packet(failed.encode()))

    def _sent(self, order: Packet, reply: Packet) -> Packet:
        """Short replies are logged whole, unless they hold shares of secrets."""
        sizes, said = (
            audit.measured(header=reply.header, tensors=reply.tensors),
            json.loads(reply.header),
        )
        whole = {} if len(reply.header) > 4096 or "by_peer" in said else {"said": said}
        self.home.audit.add("sent", **audit.kind_of(order.header), **sizes, **whole)
        return reply

    def _before_a_run(self, order: messages.AnyOrder, packet: Packet) -> Packet | None:
        match order:
            case messages.Look():
                self.say.refuse_new_run()
                is_labelled = self.say.accepted(order.terms).data.labelled
                listed = keys.flatten(order.terms.settings).get(terms.CLASSES)
                is_settled = not is_labelled or bool(listed)
                survey = self.images.surveyed(self.home.secret, order.salt, is_settled=is_settled)
                return Packet(survey.encode())
            case messages.Compare():
                self.say.refuse_new_run()
                self.say.refuse_if(self.say.policy.objections_to_comparing())
                points = set_intersection.again(self.home.secret, order.salt, packet.tensors)
                return Packet(messages.Compared().encode(), points)
            case messages.Apart():
                raise terms.RefusedSettingsError(
                    "No other site has any of the classes here "
                    f"({some(self.images.source.labels())}), so they were not sent. If they are "
                    "not classes, see `muskox data`. If they are, name them with --set "
                    "data.classes=NAME,NAME, or have the coordinator do so."
                )
            case messages.Describe():
                self.say.refuse_new_run()
                settings = self.say.accepted(order.terms)
                return self._declaring(settings, declared(*self.images.divided(settings), settings))
            case messages.Prepare():
                return self._prepared(order, packet)
        return None

    def _declaring(self, settings: Settings, held: messages.Declared) -> Packet:
        self.say.refuse_if(self.say.policy.objections_to_size(settings, held.train))
        identity = self.home.identity if settings.privacy.secure_aggregation else None
        return Packet(held.model_copy(update={"identity": identity}).encode())

    def _in_a_run(self, order: messages.AnyOrder, packet: Packet) -> Packet | None:
        if self._run is None:
            return None  # it was meant for this site before a restart, and will come again
        run, shares_scores = self._run[1], self.say.policy.shares_scores
        sent = run.checks.passed(order, packet.tensors)
        if isinstance(order, messages.WithModel):
            self.say.count(trains=isinstance(order, messages.Train | messages.TrainMasked))
        match order:
            case messages.Train() | messages.TrainMasked():
                model = _hash(self._preparation.encode(), packet.tensors)
                reply = run.train(order, sent["weights"], sent.get("shared", {}), model)
                self.say.note_progress(round=order.task.round)
                return reply
            case messages.Watch():
                point = run.watch(order, sent["weights"])
                return Packet(
                    messages.Watched(
                        round=order.round, point=point if shares_scores else None
                    ).encode()
                )
            case messages.Finish():
                score = run.finish(order, sent["weights"])
                self.say.note_progress(round=order.round, has_ended=True)
                self.say.ended = run.folder.path
                return Packet(
                    messages.Finished(
                        round=order.round, score=score if shares_scores else None
                    ).encode()
                )
            case messages.Leave():
                self.say.leave()
                self.finished = run.folder
                return None
        return Packet(run.stage(order).encode())

    def _prepared(self, order: messages.Prepare, packet: Packet) -> Packet:
        settings = self.say.accepted(order.terms)
        if self._run is None or self._run[0].order != order:
            self.say.check(order, settings)
            self.close()
            out = self._out or Path("runs", f"{self._name.replace(' ', '-')}-{order.run[:6]}")
            self._stack.enter_context((folder := RunFolder(out)).locked())
            provider = SiteDataProvider(self.images, self._name, order)
            accounts = Accountant(self.home.ledger, order.run, self.say.policy.limit)
            run = TrainingRun(
                folder, Recipe(settings, {}), provider, follows=True, accounts=accounts
            )
            assert provider.declared is not None
            self._declaring(settings, provider.declared)
            accounts.check(run.job)
            frozen = order_checks.unpacked(packet.tensors).get("weights", {})
            run.job.model.load_state_dict(frozen, strict=False)
            self.say.agree(order, settings, out)
            self._preparation = _hash(packet.header, packet.tensors)
            self._run = provider, SiteRun(run, self._stack, self._masker(order, settings))
        assert self._run[0].declared is not None
        return self._declaring(settings, self._run[0].declared)

    def _masker(self, order: messages.Prepare, settings: Settings) -> Masker | None:
        if not settings.privacy.secure_aggregation:
            return None
        needed = primitives.threshold(settings.privacy.min_sites, len(order.peers))
        note(
            f"Updates are masked, and only a sum of {needed} or more of {len(order.peers)} sites "
            f"is unmasked. Their fingerprint is {primitives.fingerprint(*order.peers)}: check with "
            "the other sites that they see the same."
        )
        return Masker(self.home.masks(order.run), self.home.secret, order.run, order.peers, needed)


def _hash(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
