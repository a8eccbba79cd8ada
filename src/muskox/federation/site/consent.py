"""A site's consent: it stays in the run that it agreed to, under the settings that it agreed to."""

from collections.abc import Iterable
from pathlib import Path

from muskox.config import keys
from muskox.config.settings import Settings
from muskox.documents import digest
from muskox.errors import counted, some
from muskox.events import note
from muskox.federation.protocol import disclosure, run_config
from muskox.federation.protocol.messages import DescribeReply, Prepare, RunConfig
from muskox.federation.protocol.run_config import RefusedSettingsError
from muskox.federation.site.policy import Policy
from muskox.federation.site.site_folder import Consent, SiteFolder, Told
from muskox.methods import registry
from muskox.privacy.secure_aggregation.memory import SignedError
from muskox.privacy.secure_aggregation.primitives import fingerprint
from muskox.state import Task

_REMEDY = "To agree to that, run join again with --new-run."
_SPARE_TRIES = 20
_PROGRESS = {"round", "trainings", "scorings", "has_ended", "client", "models"}


class ConsentGuard:
    def __init__(
        self,
        folder: SiteFolder,
        policy: Policy,
        own: keys.Flat,
        out: Path | None,
        *,
        new_run: bool,
        unmasked: bool,
    ) -> None:
        """Another `out` asks for the next run, as `new_run` does."""
        self._folder, self.policy, self.unmasked, self._said = folder, policy, unmasked, ""
        self.own = own | ({} if policy.pictures else {"report.images": False})
        stored = None if new_run else folder.consent()
        if stored and out and Path(stored.folder) != out.resolve():
            stored = None
        if new_run:
            folder.forget_answers()
        self.ended = Path(stored.folder) if stored and stored.has_ended else None
        self._consent = stored

    def accept(self, offered: RunConfig, *, was_unmasked: bool = False) -> Settings:
        """It says what will leave. A site may go on with a run that it `was_unmasked` in."""
        settings = run_config.accept(offered, self.own)
        self.refuse_if(self.policy.objections(settings))
        if not (settings.privacy.masks or self.unmasked or was_unmasked):
            cause = disclosure.find_obstacle(settings) or "privacy.secure_aggregation is off"
            raise RefusedSettingsError(
                f"This run is not masked, since {cause}. The coordinator would read this site's "
                "updates, which can reveal its images. Nothing of them was sent. To agree to that, "
                "run join again with --unmasked."
            )
        allows_majority = self.unmasked or keys.build(self.own).privacy.majority
        if settings.privacy.majority and not allows_majority:
            raise RefusedSettingsError(
                "This run unmasks a sum of over half of the sites, so one site that sides with the "
                "coordinator could expose this one's updates. Nothing of them was sent. To agree "
                "to that, run join again with --set privacy.majority=true."
            )
        if (text := disclosure.describe(settings, scores=self.policy.shares_scores)) != self._said:
            self._said = text
            note(text)
        return settings

    def refuse_if(self, objections: Iterable[str]) -> None:
        if found := list(objections):
            raise RefusedSettingsError(f"This site's policy refuses the run: {some(found)}.")

    def refuse_new_run(self) -> None:
        if self._consent:
            raise RefusedSettingsError(
                f"This site {'has finished' if self._consent.has_ended else 'is in'} the run in "
                f"{self._consent.folder}, and the coordinator is starting another. {_REMEDY}"
            )

    def check_holdings(self, settings: Settings, held: DescribeReply) -> None:
        """Before a run it gives one set of numbers, since two would give away a class's."""
        if self._consent or not settings.privacy.masks:
            return
        data = settings.data
        now = digest([data.classes, data.labelled, held.train, held.validation, held.test])
        if not self._answer_once("holdings", now):
            raise RefusedSettingsError(
                "This site has told the coordinator how many images it has, and the classes, the "
                f"split or the images have changed since. {_REMEDY}"
            )

    def check_comparison(self, founders: Iterable[str]) -> None:
        if not self._answer_once("compared_with", sorted(founders)):
            raise SignedError

    def check_common(self, common: list[str]) -> None:
        """Whether it goes on tells of its classes, so it answers for one list."""
        if not self._answer_once("common", digest(common)):
            raise RefusedSettingsError(f"The classes that the sites share have changed. {_REMEDY}")

    def _answer_once(self, field: str, now: object) -> bool:
        """False where it has given another answer."""
        if is_same := getattr(told := self._read_told(), field) in (None, now):
            told.changed(**{field: now}).write(self._folder.told)
        return is_same

    def _read_told(self) -> Told:
        return Told.read_if_there(self._folder.told) or Told()

    def check(self, request: Prepare, settings: Settings) -> None:
        own = self._folder.identity
        self.refuse_if(self.policy.objections_to_peers(settings, request.peers, own))
        gone = sorted({*(self._read_told().compared_with or ())}.difference(request.peers))
        if gone and settings.privacy.masks:
            raise RefusedSettingsError(
                f"This site compared its class names with {some([*map(fingerprint, gone)])}, which "
                f"is no founder of the run, and may have been made up. {_REMEDY}"
            )
        if self._consent is None:
            return
        if request.run != self._consent.run:
            self.refuse_new_run()
        then, now = self._consent, _consent_to(request, settings, Path())
        before = _select_binding(then.settings, settings)
        changes = [k for k in before | now.settings if before.get(k) != now.settings.get(k)]
        changes += ["rounds"] * (now.rounds > then.rounds)
        words = {"classes": "the classes", "peers": "the founding sites", "code": "the code"}
        changes += [word for k, word in words.items() if getattr(then, k) != getattr(now, k)]
        if changes:
            raise RefusedSettingsError(f"The coordinator has changed {some(changes)}. {_REMEDY}")

    def agree(self, request: Prepare, settings: Settings, out: Path) -> None:
        progress = self._consent.model_dump(include=_PROGRESS) if self._consent else {}
        self._consent, self.ended = _consent_to(request, settings, out), None
        self.save_progress(**progress)
        self._folder.forget_answers()

    def check_request(self, task: Task | None, model: dict[int, str]) -> None:
        """One to score has no `task`. A round has one model, to score and to train on."""
        then = self._consent
        assert then is not None
        if task and then.client not in (None, task.client):
            raise RefusedSettingsError("Refused a request to train as another client than before.")
        for round_, now in model.items():
            if then.models.get(round_, now) != now:
                raise RefusedSettingsError(
                    f"The coordinator has sent two models as that of round {round_}. {_REMEDY}"
                )
        if task and then.has_ended:
            raise RefusedSettingsError(f"Refused a request to train after the run's end. {_REMEDY}")
        # Retries are usual. Without a limit, they would be rounds that nobody agreed to.
        kind = "trainings" if task else "scorings"
        if (done := getattr(then, kind)) >= 2 * then.rounds + _SPARE_TRIES:
            raise RefusedSettingsError(
                f"The coordinator has asked for {done:,} {kind} in a run of "
                f"{counted(then.rounds, 'round')}, and asks for more. {_REMEDY}"
            )
        client = task.client if task else then.client
        self.save_progress(client=client, models=then.models | model, **{kind: done + 1})

    def save_progress(self, **fields: object) -> None:
        assert self._consent is not None
        self._consent = self._consent.changed(**fields)
        self._consent.write(self._folder.agreed)


def _select_binding(flat: keys.Flat, settings: Settings) -> keys.Flat:
    """Settings go by how they differ from the defaults, so a new one changes nothing."""
    idle = registry.build_methods(settings).idle
    free = {"rounds", *run_config.LOCAL, *run_config.MACHINE_SETTINGS, *idle}
    binding = keys.select_binding(registry.drop_defaults(flat))
    return {key: value for key, value in binding.items() if key not in free}


def _consent_to(request: Prepare, settings: Settings, out: Path) -> Consent:
    return Consent(
        run=request.run,
        folder=str(out.resolve()),
        settings=_select_binding(keys.flatten(request.config.settings), settings),
        rounds=settings.rounds,
        classes=request.classes,
        peers=request.peers,
        code={k: v for k, v in request.config.code.items() if k not in settings.evaluation.attacks},
    )
