"""`muskox federation serve`: from settings and invited sites to a finished run folder."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from muskox import plugin_loader
from muskox.config import keys, recipes
from muskox.config.recipes import Recipe
from muskox.config.settings import Settings
from muskox.config.values import pick
from muskox.errors import MuskoxError, some
from muskox.events import note, warn
from muskox.federation import status
from muskox.federation.audit import AuditLog
from muskox.federation.coordinator import agreement
from muskox.federation.coordinator.delivery import Delivery
from muskox.federation.coordinator.masked_rounds import SAVED_SUM
from muskox.federation.coordinator.remote_clients import RemoteClients
from muskox.federation.coordinator.rounds import ReplanError
from muskox.federation.coordinator.site_pool import SitePool
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.protocol import disclosure, messages, run_config
from muskox.federation.status import StatusBoard
from muskox.federation.transport.https.server import open_link
from muskox.federation.transport.interface import Link, Packet
from muskox.methods import registry
from muskox.store.records import Summary
from muskox.store.run_folder import RunFolder
from muskox.training import verdict
from muskox.training.client import privacy_checks
from muskox.training.run import TrainingRun
from muskox.training.setup import resume

_SHOWN_ROUNDS = 100  # that the status looks back over, after a restart


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    quorum: int | None  # None is a majority
    deadline: float
    data: str | None = None  # the coordinator's own test images
    is_default_out: bool = False


def default_out(home: Path, label: str, recipe: Recipe) -> Path:
    return resume.default_folder(home, label, _for_sites(recipe), recipes.NO_DATA)


def serve(
    coordinator: CoordinatorFolder, recipe: Recipe, out: Path, options: ServeOptions
) -> Summary:
    folder = RunFolder(out)
    with folder.locked():
        check(folder, recipe.settings, options, invited := sorted(coordinator.roster()))
        with open_link(coordinator) as link, status.serving(coordinator) as board:
            note(f"Listening on {coordinator.listen}. Invited: {some(invited, 20)}.")
            return coordinate(folder, recipe, options, link, coordinator.audit, board)


def check(folder: RunFolder, given: Settings, options: ServeOptions, invited: list[str]) -> None:
    if (earlier := folder.record()) and earlier.holdings is None:
        raise MuskoxError(
            f"{folder.path} holds a run that is not a coordinator's. Choose another --out."
        )
    run_config.refuse_what_is_simulated(given)
    for name in plugin_loader.list_plugins(given):
        plugin_loader.load(name)
    agreement.open_test_images(options.data, given)
    _check_counts(given, options.quorum, None if earlier else len(invited))
    privacy_checks.check_methods(given, registry.build_methods(given))
    _note_unused_settings(given, options)


def coordinate(
    folder: RunFolder,
    recipe: Recipe,
    options: ServeOptions,
    link: Link,
    log: AuditLog,
    board: StatusBoard,
) -> Summary:
    sites, asked = SitePool(link, options.deadline, log, board), _for_sites(recipe)
    recipe = resume.restore_recipe(folder, asked, is_default=options.is_default_out)
    if not folder.record():
        recipe = _choose_masking(recipe, len(link.sites()))
    given = recipe.settings
    note(disclosure.describe(given))
    privacy = given.privacy
    board.change(
        run=str(folder.path),
        rounds=given.rounds,
        stage="Starting",
        secure_aggregation=privacy.masks,
        budget=privacy.epsilon if privacy.adds_noise else None,
        delta=privacy.delta if privacy.adds_noise else None,
    )
    if not folder.record():
        link.offer(messages.Offer(config=run_config.share(given, given)).encode())
    own = agreement.open_test_images(options.data, given)
    provider = agreement.Agreement(sites, folder, given, options.quorum, own)
    run = TrainingRun(folder, recipe, provider)
    assert run.record.federation is not None
    # Where nobody chose a precision or a number of threads, each site picks its own.
    chosen: keys.Flat = {
        k: getattr(run.settings, k) for k in ("precision", "threads") if k in run.record.typed
    }
    request = messages.Prepare(
        run=run.record.federation.run,
        config=run_config.share(run.settings, keys.apply_changes(asked.settings, chosen)),
        classes=run.record.classes,
        peers=sorted((run.record.federation.peers or {}).values()),
    )
    offer = messages.Offer(config=request.config, classes=request.classes, peers=request.peers)
    link.offer(offer.encode())
    backbone = run.job.adviser.backbone_weights() if run.job.adviser else {}
    frozen = messages.pack(weights=run.job.frozen_weights(), adviser=backbone)
    sites.preparation = Packet(request.encode(), frozen)
    run.begin()
    if run.job.local:
        warn(
            f"{run.record.method} keeps part of the model at each site, so only a site's model "
            "is whole. The coordinator's has the first weights in that part."
        )
    clients = RemoteClients(run, sites, options.quorum)
    if clients.sums and clients.sums.founders.needed == 3 == len(request.peers) > privacy.min_sites:
        note(
            "A masked sum needs all three sites, so training waits while one is away. A run with "
            "privacy.majority=true goes on with two, each of which can work out the other's update."
        )
    for line in folder.metrics()[-_SHOWN_ROUNDS:]:
        clients.show_status(line)
    while run.state.round < run.settings.rounds:
        with suppress(ReplanError):
            run.train(clients, on_round=clients.show_status)
    (folder.path / SAVED_SUM).unlink(missing_ok=True)
    run.save_model()
    summary = Delivery(clients).deliver()
    verdict.refuse_useless(run, summary)
    return summary


def _for_sites(recipe: Recipe) -> Recipe:
    """The sites are the clients, whatever data and split the settings were written for."""
    changes: keys.Flat = {
        "data.source": recipes.NO_DATA,
        "data.split": "folders",
        "clients": "auto",
        "evaluation.alone": False,
    }
    given = keys.build(keys.to_given(recipe.settings) | changes)
    return Recipe(given, recipe.typed | changes, recipe.preset)


def _check_counts(given: Settings, quorum: int | None, invited: int | None) -> None:
    fewest, cause = agreement.fewest_sites(given, quorum)
    if invited == 0:
        raise MuskoxError("No site is invited. Run `muskox federation invite NAME` for each.")
    if invited is not None and invited < fewest:
        raise MuskoxError(
            f"{cause} is {fewest}, but the number of invited sites is {invited}. Lower it, or "
            "invite more."
        )
    if isinstance(sampled := given.schedule.sampled, int) and (quorum or 0) > sampled:
        raise MuskoxError(
            f"--quorum is {quorum}, but only {sampled} sites train in a round (schedule.sampled). "
            "Lower --quorum."
        )


def _choose_masking(recipe: Recipe, invited: int) -> Recipe:
    """For a new run. Sites that are to be masked cannot take turns, as a preset may have them."""
    given, changes = recipe.settings, keys.Flat()
    asked = given.privacy.secure_aggregation
    takes_turns = given.schedule.sampled == 1 and "schedule.sampled" not in recipe.typed
    if asked and takes_turns and invited > 1:
        changes["schedule.sampled"] = "all"
    obstacle = disclosure.find_obstacle(keys.build(keys.to_given(given) | changes), invited)
    if obstacle and asked is True:
        raise MuskoxError(
            f"This run cannot be masked, since {obstacle}. Change that, or set "
            "privacy.secure_aggregation=false."
        )
    if obstacle or not asked:
        cause, changes = obstacle or "privacy.secure_aggregation is off", {}
        note(f"This run is not masked, since {cause}. Each site must join with --unmasked.")
    changes["privacy.secure_aggregation"] = is_masked = bool(asked and not obstacle)
    changes["server.compress"] = pick(given.server.compress, is_masked)
    _check_counts(given := keys.build(keys.to_given(given) | changes), None, invited)
    return replace(recipe, settings=given)


def _note_unused_settings(given: Settings, options: ServeOptions) -> None:
    if given.data.source not in {"sample", recipes.NO_DATA} or given.clients != "auto":
        note("The sites are the clients, so data.source, data.split and clients do not apply.")
    flat = keys.table(given)
    if theirs := [key for key, usual in run_config.SITE_SETTINGS.items() if flat[key] != usual]:
        note(f"{some(theirs)} does not reach the sites. Each sets its own, with `join --set`.")
    if given.data.share < 1:
        note(f"data.share is {given.data.share:g}, so each site uses that share of its images.")
    if options.data is None and (given.evaluation.last > 1 or given.evaluation.suite == "flats"):
        note("Sites score the last round alone, and run no transfer attack. Those need --data.")
