"""What `auto` becomes in a new run. A setting that the user gave is kept, if it can be met.

Each function gives one section, from the sections that it depends on.
"""

import math
from typing import Literal

import torch

from muskox import cpu, machine
from muskox.config import conventions, keys
from muskox.config.recipes import Recipe
from muskox.config.resolved import Resolved
from muskox.config.settings import AttackSettings, Settings, TrainingSettings, replace
from muskox.config.values import AUTO, pick
from muskox.data.pool import Survey
from muskox.methods import registry
from muskox.methods.registry import Methods
from muskox.models import factory
from muskox.training.measurements import eps_check
from muskox.training.setup import auto_data, auto_model, checks, photos, private, small_grey
from muskox.training.setup.run_data import ClientCounts
from muskox.training.setup.warm_start import Start
from muskox.transforms import STRENGTHS

_FEWEST_STEPS = 12  # for an average client in a round
_MOST_IN_TURN = 10  # clients. With more, some would hardly get a turn
_EPOCHS_FOR_EACH = 0.6  # of the clients, in a turn: 18 passes over the images in 30 rounds
_MOST_GPU_STREAMS = 8
# Under Muon. More passes over a few thousand images overfit under attack.
_ROUNDS_A_PASS = 12
_FEWEST_IN_A_ROUND, _MOST_IN_A_ROUND, _MOST_IF_CHEAP = 96, 256, 2048  # of all the clients together
_RAMP, _RAMP_UNDER_MUON = 1 / 3, 0.15  # of the rounds
ENOUGH_ROUNDS = 20  # a shorter run is a trial, which need not have learnt
_FLOOR = 0.3
_DIMMED = 0.3  # a full attack of 8/255 drowns a dark image, so a model gives up on those
_RATES = {"sgd": 0.03, "adamw": 1e-3, "muon": 1.5e-3}


def from_survey(
    recipe: Recipe, methods: Methods, survey: Survey, start: Start | None, *, has_gpu: bool = False
) -> Settings:
    """All but the settings that depend on the number of images, or on the machine."""
    given = photos.with_preset(recipe, methods, survey, start)
    given = small_grey.with_preset(given, recipe, methods, survey)
    given = private.with_preset(given, recipe, survey)
    given = auto_model.from_start(checks.enforce(given, methods), start)
    given = auto_data.fill(given, survey)
    given = auto_model.with_network(given, survey, start.file if start else None, has_gpu=has_gpu)
    side = max(pick(given.image_size, [0]))
    # It would never reach eps. A stored sweep's rows must all have one recipe, though.
    if pick(given.attack.ramp, 0) > given.rounds and not recipe.for_colour:
        given = replace(given, attack=replace(given.attack, ramp=AUTO))
    strength = pick(given.corruption.strength, STRENGTHS.get(given.corruption.kind, 1.0))
    settings = replace(
        _with_turns(given, methods),
        attack=_attack(given, _usual_eps(given), methods),
        corruption=replace(given.corruption, strength=strength),
    )
    objective = replace(given.objective, floor=pick(given.objective.floor, _floor(given)))
    settings = replace(settings, training=_training(settings, side), objective=objective)
    return registry.fill_options(with_scoring_threat(settings, recipe))


def from_counts(settings: Settings, counts: ClientCounts, device: torch.device) -> Resolved:
    """The rest. A run that resumes has all of it but `workers`."""
    model, sampled = settings.model.name, settings.schedule.sampled
    # bfloat16 gains nothing on the CNN, and a user's model may not be ready for it.
    may_mix = model != "cnn" and not factory.is_own(model) and not settings.privacy.adds_noise
    fastest: Literal["float32", "int16", "bfloat16"]
    fastest = "int16" if device.type == "cpu" else "float32"
    fastest = "bfloat16" if machine.has_bfloat16(device) else fastest
    at_once = min(sampled if isinstance(sampled, int) else counts.clients, counts.here)
    cores, has_gpu = cpu.cores(), device.type != "cpu"
    share = cores if settings.backend == "eager" else max(1, cores // at_once)
    threads = pick(settings.threads, share)
    room = _MOST_GPU_STREAMS if device.type == "cuda" else max(1, cores // threads)
    if settings.samples_by_rate:
        training = private.choose_work(settings, counts, has_gpu=has_gpu)
    else:
        training = _with_work(settings.training, counts, has_gpu or model == "cnn")
    settings = replace(
        settings,
        clients=counts.clients,
        training=training,
        precision=pick(settings.precision, fastest if may_mix else "float32"),
        threads=threads,
        workers=pick(settings.workers, min(at_once, room)),
    )
    return keys.to_resolved(settings)


def _with_work(
    training: TrainingSettings, counts: ClientCounts, is_cheap: bool
) -> TrainingSettings:
    """How much of its images a client trains on in a round."""
    steps = math.ceil(counts.training_images / counts.clients / training.batch_size)
    epochs, fraction = math.ceil(_FEWEST_STEPS / steps), 1.0
    if training.optimizer == "muon" and training.epochs == AUTO and not training.steps:
        most = _MOST_IF_CHEAP if is_cheap else _MOST_IN_A_ROUND
        wanted = min(most, max(_FEWEST_IN_A_ROUND, counts.training_images / _ROUNDS_A_PASS))
        epochs, fraction = 1, min(1.0, float(f"{wanted / counts.training_images:.3g}"))
    return replace(
        training, epochs=pick(training.epochs, epochs), fraction=pick(training.fraction, fraction)
    )


def _with_turns(given: Settings, methods: Methods) -> Settings:
    """One client a round, unless something needs several: privacy, the rule or the schedule."""
    schedule, clients = given.schedule, pick(given.clients, 1)
    if schedule.sampled != AUTO:
        return given
    needs_several = (
        given.privacy.masks
        or given.privacy.adds_noise  # its budget is planned for a client that trains every round
        or methods.needs_single_updates
        or given.hostile.kind != "none"
        or schedule.n_a not in ("all", 0, 1)
    )
    if needs_several or not 1 < clients <= _MOST_IN_TURN:
        return replace(given, schedule=replace(schedule, sampled="all"))
    epochs = pick(given.training.epochs, round(_EPOCHS_FOR_EACH * clients))
    training = replace(given.training, epochs=epochs)
    return replace(given, schedule=replace(schedule, sampled=1), training=training)


def _training(given: Settings, side: int) -> TrainingSettings:
    training, model = given.training, given.model
    fine_tunes = model.pretrained is True or (model.start != "none" and model.name != "cnn")
    optimizer: Literal["auto", "sgd", "adamw", "muon"] = pick(
        training.optimizer, "adamw" if fine_tunes else "sgd"
    )
    is_by_noise = given.samples_by_rate and optimizer == "sgd"  # once the images are counted
    return replace(
        training,
        optimizer=optimizer,
        lr=training.lr if is_by_noise else pick(training.lr, _RATES[optimizer]),
        weight_decay=pick(training.weight_decay, 0.1 if optimizer == "adamw" else 0.0),
        shift=pick(training.shift, side // 16),
        dim=pick(training.dim, _DIMMED if _usual_eps(given) >= 8 / 255 else 0.0),
        batch_norm=pick(
            training.batch_norm, "fixed" if fine_tunes and optimizer == "muon" else "batch"
        ),
    )


def _floor(given: Settings) -> float:
    """For a run that weighs the classes alike, and whose last round moves it little."""
    is_settled = given.training.lr_schedule == "cosine" and not given.server.average
    is_due = given.objective.prior and given.data.labelled and given.rounds >= ENOUGH_ROUNDS
    return _FLOOR if is_settled and is_due else 0


def _usual_eps(settings: Settings) -> float:
    side = max(pick(settings.image_size, [0]))
    return conventions.usual_eps(conventions.CONVENTIONS.get(settings.data.source), side)


def _attack(given: Settings, usual_eps: float, methods: Methods) -> AttackSettings:
    attack, model = given.attack, given.model
    is_muon = given.training.optimizer == "muon"
    is_cheap = model.name != "cnn" and pick(attack.eps, usual_eps) <= 8 / 255
    one_step = "nfgsm" if is_muon or (model.pretrained and given.data.channels == 3) else "ffgsm"
    name = pick(attack.name, one_step if is_cheap and attack.steps == AUTO else "pgd")
    method = registry.build_training_attack(replace(given, attack=replace(attack, name=name)))
    assert method is not None
    eps = pick(attack.eps, method.usual_eps(usual_eps))
    steps = pick(attack.steps, 1 if "attack.steps" in method.ignores else 6 if eps > 0.2 else 3)
    step = pick(attack.step, min(0.999, method.usual_step(eps, steps)))
    is_defended = "attack.name" not in methods.idle and given.schedule.n_a and given.schedule.abr
    is_free = bool(is_defended) and attack.eps == given.evaluation.eps == AUTO and not method.threat
    return replace(
        attack,
        name=name,
        eps=eps,
        steps=steps,
        step=step,
        ramp=pick(attack.ramp, round((_RAMP_UNDER_MUON if is_muon else _RAMP) * given.rounds)),
        lower=pick(attack.lower, is_free and given.rounds >= eps_check.FEWEST_ROUNDS),
    )


def with_scoring_threat(settings: Settings, recipe: Recipe) -> Settings:
    """`evaluation.eps` stays `auto` where that means `attack.eps`."""
    scoring, attack = settings.evaluation, registry.build_training_attack(settings)
    assert attack is not None
    if (scoring.eps, scoring.norm) != (AUTO, "linf"):
        return settings
    names_a_norm = "evaluation.norm" in recipe.typed and "evaluation.eps" not in recipe.typed
    names_attacks = scoring.attacks or scoring.suite in {"fatcc", "flats"}
    usual, is_unset = _usual_eps(settings), recipe.settings.attack.eps == AUTO
    if attack.threat and not (names_a_norm or names_attacks):
        scoring = replace(scoring, norm=attack.threat[0], eps=attack.threat[1])
    elif is_unset and settings.attack.eps == attack.usual_eps(usual) != usual:
        scoring = replace(scoring, eps=usual)
    return replace(settings, evaluation=scoring)
