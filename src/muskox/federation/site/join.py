"""`muskox federation join`: one long-lived process that answers the coordinator's requests."""

import json
import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError

from muskox import extras, machine
from muskox.config import keys, recipes
from muskox.config.recipes import Recipe
from muskox.config.settings import PrivacySettings, Settings
from muskox.errors import MuskoxError, first_line, some
from muskox.events import note
from muskox.federation import audit
from muskox.federation.protocol import downloads, messages, run_config
from muskox.federation.protocol.run_config import RefusedSettingsError
from muskox.federation.site import request_checks, stages
from muskox.federation.site.consent import ConsentGuard
from muskox.federation.site.policy import Policy
from muskox.federation.site.site_folder import SiteFolder
from muskox.federation.site.site_images import SiteDataProvider, SiteImages
from muskox.federation.site.site_run import SiteRun
from muskox.federation.transport.interface import Packet, SiteEnd
from muskox.privacy.accountant import Accountant, OverBudgetError
from muskox.privacy.secure_aggregation import quorum
from muskox.privacy.secure_aggregation.masker import BrokenProtocolError, Masker
from muskox.privacy.secure_aggregation.memory import SignedError, StaleError
from muskox.privacy.secure_aggregation.rules import Founders
from muskox.store.run_folder import RunFolder
from muskox.training.client import privacy_budget
from muskox.training.run import TrainingRun

PATIENCE_SECONDS = 30  # for a coordinator that has gone, once the run has ended
_REFUSALS = (RefusedSettingsError, BrokenProtocolError, OverBudgetError)
_SITTING_OUT: dict[type[Exception], tuple[messages.Failure, str]] = {
    StaleError: (messages.Failure(failed="stale"), "it is not in that attempt"),
    SignedError: (messages.Failure(failed="signed"), "it has signed another such sum"),
    OverBudgetError: (messages.Failure(failed="budget"), "its privacy budget is spent"),
}
_SETTABLE = (*run_config.MACHINE_SETTINGS, *run_config.SITE_SETTINGS, run_config.CLASSES)
_CONSENTS = (run_config.LABELLED, run_config.MAJORITY)


@dataclass(frozen=True, kw_only=True)
class SiteOptions:
    """What the person at a site has chosen."""

    settings: keys.Flat = field(default_factory=dict)  # as they were typed
    policy: Policy = field(default_factory=Policy)
    new_run: bool = False  # it may leave the run that it is in
    unmasked: bool = False  # it may send readable updates


def take_part(node: SiteEnd, site: "Site") -> RunFolder:
    """Returns once the site has the final model, and the coordinator its score."""
    with closing(site), closing(node):
        note(f"This site's audit log and budget are in {site.state.path}.")
        reply: Packet | None = None
        while not site.finished:
            packet = node.receive(PATIENCE_SECONDS if site.consent.ended else math.inf, reply)
            if packet is None:
                assert site.consent.ended is not None
                note("The run has ended, and its coordinator is gone. --new-run waits for another.")
                return RunFolder(site.consent.ended)
            try:
                reply = site.answer(packet)
            except Exception as error:
                node.reply(site.report_failure(packet, error))
                raise
        return site.finished


class Site:
    def __init__(
        self, name: str, data: str, out: Path | None, state: SiteFolder, options: SiteOptions
    ) -> None:
        if others := sorted(options.settings.keys() - {*_SETTABLE, *_CONSENTS}):
            raise MuskoxError(
                f"The coordinator sets {some(others)}. A site sets {', '.join(_SETTABLE)}."
            )
        own = recipes.anchor_paths(dict(options.settings), Path())
        machine.device((chosen := keys.build(own)).device)
        if chosen.report.tensorboard:
            extras.require("tensorboard")
        self._name, self._out, self.state, self._options = name, out, state, options
        own |= {"data.source": data, "data.split": "iid"}
        self.consent = ConsentGuard(
            state, options.policy, own, out, new_run=options.new_run, unmasked=options.unmasked
        )
        if out is not None:
            with RunFolder(out).locked():
                if (record := RunFolder(out).record()) and record.site != name:
                    raise MuskoxError(f"{out} holds another run. Choose another --out.")
        note(f"Looking through the images in {data}.")
        self.images, self._stack = SiteImages(data, chosen, state), ExitStack()
        self._is_comparing = False  # it has accepted an offer whose classes are open
        self._comparer: Masker | None = None
        self._run: SiteRun | None = None
        self._prepared: tuple[messages.Prepare, Packet] | None = None  # with its reply
        self.finished: RunFolder | None = None  # set once the site may leave

    def close(self) -> None:
        self._run = self._prepared = None
        self._stack.close()

    def answer(self, packet: Packet) -> Packet | None:
        kind = audit.describe_request(packet.header)
        self.state.audit.add("asked", **kind, **audit.measure(**vars(packet)))
        try:
            request = messages.REQUESTS.validate_json(packet.header)
        except ValidationError:
            raise RefusedSettingsError("Refused a request that is not one of muskox's.") from None
        try:
            reply = self._dispatch(request, packet)
        except downloads.LackingError:
            reply = Packet(messages.Failure(failed="lacking").encode())
        except (StaleError, SignedError, OverBudgetError) as error:
            if isinstance(request, messages.Prepare):
                raise
            failed, reason = _SITTING_OUT[type(error)]
            detail = f" {error}" * isinstance(error, OverBudgetError)
            note(f"Sitting this sum out, since {reason}.{detail}")
            self.state.audit.add("refused", **kind, reason=reason)
            reply = Packet(failed.encode())
        return reply and self._log_reply(packet, reply)

    def report_failure(self, packet: Packet, error: Exception) -> Packet:
        is_refusal = isinstance(error, _REFUSALS)
        kind, reason = audit.describe_request(packet.header), first_line(error)
        self.state.audit.add("refused" if is_refusal else "failed", **kind, reason=reason)
        failed = messages.Failure(failed="settings" if is_refusal else "error")
        return self._log_reply(packet, Packet(failed.encode()))

    def _log_reply(self, request: Packet, reply: Packet) -> Packet:
        """Short replies are logged whole, unless they hold shares of secrets."""
        sizes, said = audit.measure(**vars(reply)), json.loads(reply.header)
        has_shares = "boxes" in said or "shares" in said
        whole = {} if len(reply.header) > 4096 or has_shares else {"said": said}
        self.state.audit.add("sent", **audit.describe_request(request.header), **sizes, **whole)
        return reply

    def _dispatch(self, request: messages.AnyRequest, packet: Packet) -> Packet | None:
        match request:
            case messages.SurveyImages():
                self.consent.refuse_new_run()
                self.consent.accept(request.config)
                found = self.images.survey(run_config.parse(request.config))
                self._is_comparing = bool(found.room)
                return Packet(found.encode())
            case messages.Describe():
                self.consent.refuse_new_run()
                settings = self.consent.accept(request.config)
                if request.common is not None:
                    if settings.privacy.masks:
                        self.consent.check_common(request.common)
                    self.images.check_common(request.common, is_masked=settings.privacy.masks)
                return self._describe(settings)
            case messages.Prepare():
                return self._prepare(request, packet)
            case messages.Leave() if self._run:
                self.finished = self._run.leave()
            case messages.Train() | messages.Evaluate() | messages.Finish() if self._run:
                return self._run.answer(request, packet)
        if isinstance(request, messages.Stage | messages.AddUp):
            if request.label.step == "classes":
                return self._compare_classes(request)
            if self._run:
                return self._run.add_up(request)
        return None  # outside a run, it was meant for this site before a restart, and comes again

    def _compare_classes(self, request: messages.Stage | messages.AddUp) -> Packet:
        self.consent.refuse_new_run()
        if isinstance(request, messages.Advertise) and self._is_comparing:
            policy, own = self.consent.policy, self.state.identity
            self.consent.refuse_if(policy.objections_to_pins(request.founders, own))
            founders = Founders("classes", request.founders, PrivacySettings())
            self._comparer = Masker(self.state.compared, self.state.secret, founders)
        if (masker := self._comparer) is None:
            raise StaleError
        if not isinstance(request, messages.AddUp):
            return Packet(stages.answer(masker, request, abstains=False).encode())
        cohort, names = request.cohort, self.images.code_classes()
        if request.label.round or not {*cohort.panel} == {*cohort.sites} == {*masker.founders.keys}:
            raise BrokenProtocolError("it compares the classes of only some sites")
        (_, seat), seats = masker.open_boxes(request.label, cohort), len(cohort.sites)
        if not (seat and max(1, len(names)) <= request.room <= messages.MOST_COMPARED / seats):
            raise BrokenProtocolError("it has no room for this site's classes")
        self.consent.check_comparison(cohort.sites)
        words = {"names": quorum.lock_names(names, seat, seats, request.room)}
        return stages.add_up(masker, request, words)

    def _describe(self, settings: Settings, classes: list[str] | None = None) -> Packet:
        identity = self.state.identity if settings.privacy.masks else None
        held = self.images.describe(settings, classes)
        self.consent.refuse_if(self.consent.policy.objections_to_size(settings, held.train))
        self.consent.check_holdings(settings, held)
        return Packet(held.changed(identity=identity).encode())

    def _prepare(self, request: messages.Prepare, packet: Packet) -> Packet:
        out = self._out or Path("runs", f"{self._name.replace(' ', '-')}-{request.run[:6]}")
        then = RunFolder(out).record()
        is_in_it = then and then.federation and then.federation.run == request.run
        was_unmasked = bool(then and is_in_it and not then.settings.privacy.masks)
        settings = self.consent.accept(request.config, was_unmasked=was_unmasked)
        if self._prepared and self._prepared[0] == request:
            return self._prepared[1]
        self.consent.check(request, settings)
        self.close()
        self._stack.enter_context((folder := RunFolder(out)).locked())
        classes = self.images.name_classes(request.classes)
        provider = SiteDataProvider(self.images, self._name, request.run, classes)
        accounts = Accountant(self.state.ledger, request.run, self.consent.policy.limit)
        run = TrainingRun(folder, Recipe(settings, {}), provider, follows=True, accounts=accounts)
        reply = self._describe(settings, classes)
        seen = self.state.images(request.run)
        self.images.compare_with(seen, settings, classes, is_agreed=self._options.new_run)
        privacy_budget.check_budget(accounts, run.job)
        sent = request_checks.unpack(packet.tensors)
        run.job.model.load_state_dict(sent.get("weights", {}), strict=False)
        if run.job.adviser:
            run.job.adviser.load_backbone(sent.get("adviser", {}))
        if not self.consent.policy.shares_scores:  # its counts of right answers then stay at zero
            run.job = replace(run.job, validation=[])
        self.consent.agree(request, settings, out)
        self._run = SiteRun(run, packet, self._stack, self.consent, self._masker(request, settings))
        self._prepared = request, reply
        return reply

    def _masker(self, request: messages.Prepare, settings: Settings) -> Masker | None:
        if not settings.privacy.masks:
            return None
        founders = Founders(request.run, request.peers, settings.privacy)
        note(
            f"A sum is unmasked only if it holds {founders.needed} of the {len(request.peers)} "
            f"sites that began the run. Their fingerprint is {founders.hash}: check with the other "
            "sites that they see the same."
        )
        return Masker(self.state.masks(request.run), self.state.secret, founders)
