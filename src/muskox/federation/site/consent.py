"""A site's consent: it stays in the run that it agreed to, under the settings that it agreed to."""

from collections.abc import Iterable
from pathlib import Path

from muskox.config import keys
from muskox.config.settings import Settings
from muskox.errors import counted, some
from muskox.federation.protocol import run_config
from muskox.federation.protocol.messages import Prepare, RunConfig
from muskox.federation.protocol.run_config import RefusedSettingsError
from muskox.federation.site.policy import Policy
from muskox.federation.site.site_folder import Consent, SiteFolder
from muskox.methods import registry

_REMEDY = "To agree to that, run join again with --new-run."
_SPARE_TRIES = 20
_PROGRESS = {"round", "trainings", "scorings", "has_ended"}


class ConsentGuard:
    def __init__(
        self, folder: SiteFolder, policy: Policy, own: keys.Flat, out: Path | None, *, new_run: bool
    ) -> None:
        """Starting `join` after it has left a run, or with another `out`, asks for the next one."""
        self._folder, self.policy = folder, policy
        self.own = own | ({} if policy.pictures else {"report.images": False})
        stored = None if new_run else folder.consent()
        if stored and out and Path(stored.folder) != out.resolve():
            stored = None
        self.ended = Path(stored.folder) if stored and stored.has_ended else None
        self._consent = None if stored and stored.has_left else stored

    def accept(self, offered: RunConfig) -> Settings:
        settings = run_config.accept(offered, self.own)
        self.refuse_if(self.policy.objections(settings))
        return settings

    def refuse_if(self, objections: Iterable[str]) -> None:
        if found := list(objections):
            raise RefusedSettingsError(f"This site's policy refuses the run: {some(found)}.")

    def refuse_new_run(self) -> None:
        if self._consent:
            raise RefusedSettingsError(
                f"This site is in the run in {self._consent.folder}, and the coordinator is "
                f"starting another. {_REMEDY}"
            )

    def check(self, request: Prepare, settings: Settings) -> None:
        self.refuse_if(
            self.policy.objections_to_peers(settings, request.peers, self._folder.identity)
        )
        if self._consent is None:
            return
        if request.run != self._consent.run:
            self.refuse_new_run()
        then, now = self._consent, _consent_to(request, settings, Path())
        changes = [
            k for k in then.settings | now.settings if then.settings.get(k) != now.settings.get(k)
        ]
        changes += ["rounds"] * (now.rounds > then.rounds)
        changes += [
            f"the {k}" for k in ("classes", "peers", "code") if getattr(then, k) != getattr(now, k)
        ]
        if changes:
            raise RefusedSettingsError(f"The coordinator has changed {some(changes)}. {_REMEDY}")

    def agree(self, request: Prepare, settings: Settings, out: Path) -> None:
        progress = self._consent.model_dump(include=_PROGRESS) if self._consent else {}
        self._consent, self.ended = _consent_to(request, settings, out), None
        self.save_progress(**progress)

    def count_request(self, *, trains: bool) -> None:
        """Retries are usual. Without a limit, they would be rounds that nobody agreed to."""
        assert self._consent is not None
        if trains and self._consent.has_ended:
            raise RefusedSettingsError(f"Refused a request to train after the run's end. {_REMEDY}")
        kind = "trainings" if trains else "scorings"
        if (done := getattr(self._consent, kind)) >= 2 * self._consent.rounds + _SPARE_TRIES:
            raise RefusedSettingsError(
                f"The coordinator has asked for {done:,} {kind} in a run of "
                f"{counted(self._consent.rounds, 'round')}, and asks for more. {_REMEDY}"
            )
        self.save_progress(**{kind: done + 1})

    def leave(self) -> None:
        if self._consent and self._consent.has_ended:
            self.save_progress(has_left=True)

    def save_progress(self, **fields: object) -> None:
        assert self._consent is not None
        self._consent = self._consent.changed(**fields)
        self._folder.save_consent(self._consent)


def _consent_to(request: Prepare, settings: Settings, out: Path) -> Consent:
    """Settings go by how they differ from the defaults, so an upgrade changes nothing."""
    free = {
        "rounds",
        *run_config.LOCAL,
        *run_config.MACHINE_SETTINGS,
        *registry.build_methods(settings).idle,
    }
    theirs = keys.select_binding(registry.drop_defaults(keys.flatten(request.config.settings)))
    return Consent(
        run=request.run,
        folder=str(out.resolve()),
        settings={key: value for key, value in theirs.items() if key not in free},
        rounds=settings.rounds,
        classes=request.classes,
        peers=request.peers,
        code={k: v for k, v in request.config.code.items() if k not in settings.evaluation.attacks},
    )
