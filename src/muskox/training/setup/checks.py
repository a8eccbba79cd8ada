"""Settings that must agree with each other, in a new run, a resumed one and a site's alike."""

from muskox.config import keys
from muskox.config.settings import Settings, replace
from muskox.config.values import AUTO
from muskox.errors import MuskoxError
from muskox.methods.registry import Methods
from muskox.models.networks import embedder
from muskox.training.measurements import eps_check


def enforce(settings: Settings, methods: Methods) -> Settings:
    """With what the methods, differential privacy and `model.start` require."""
    for typed, (value, method) in methods.requires.items():
        ((key, wanted),) = keys.normalise({typed: value}).items()
        now = keys.table(settings).get(key, AUTO)
        if now != wanted and (now == AUTO or (key, now) == ("model.head", "unit")):  # a preset's
            settings = keys.build(keys.to_given(settings) | {key: wanted})
        elif now != wanted:
            raise MuskoxError(
                f"{method} needs {key}={str(value).lower()}, and it is {str(now).lower()}. "
                "Set it so."
            )
    if settings.training.optimizer == "muon" and methods.needs_local_steps:
        raise MuskoxError(
            f"{methods.label} needs clients that take steps of their own, and under muon they send "
            "one gradient. Set training.optimizer to adamw or sgd."
        )
    if settings.privacy.adds_noise:  # its counts of validation images would drown in the noise
        settings = replace(settings, attack=replace(settings.attack, lower=False))
    if settings.model.start != "none":
        settings = replace(settings, model=replace(settings.model, pretrained=False))
    return settings


def check(settings: Settings, clients: int) -> None:
    """Once the model and the number of clients are known."""
    schedule, corruption = settings.schedule, settings.corruption
    if not settings.data.labelled and settings.model.name != embedder.NAME:
        raise MuskoxError(
            "A classifier needs labels, so leave data.labelled on. To harden a face model "
            "without them, use `muskox faces harden`."
        )
    if settings.attack.lower is True and settings.rounds < eps_check.FEWEST_ROUNDS:
        raise MuskoxError(
            f"attack.lower needs {eps_check.FEWEST_ROUNDS} rounds or more. Raise rounds, or set "
            "attack.lower=false."
        )
    sampled = schedule.sampled if isinstance(schedule.sampled, int) else clients
    everyone = ("clients", clients)
    pool = ("schedule.sampled", sampled) if schedule.method == "I" else everyone
    limits = [
        ("schedule.sampled", sampled, everyone),
        ("schedule.n_a", schedule.n_a, pool),
        ("corruption.clients", corruption.clients * (corruption.kind != "none"), everyone),
    ]
    for key, count, (limit, most) in limits:
        if isinstance(count, int) and count > most:
            raise MuskoxError(f"{key} is {count}, but {limit} is only {most}. Lower {key}.")
    is_a_share = corruption.kind in {"resolution", "eyes"}
    if is_a_share and corruption.strength != AUTO and corruption.strength > 1:
        raise MuskoxError(
            f"For '{corruption.kind}', corruption.strength is a share of the side, like 120/224."
        )
