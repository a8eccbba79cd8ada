"""What `privacy.*` asks of the model and the methods."""

from muskox import extras
from muskox.config.settings import Settings
from muskox.errors import MuskoxError
from muskox.methods.registry import Methods
from muskox.plugins import Objective
from muskox.training.client.gradients import PrivateGradient
from muskox.training.job import Job


def check_gradients(job: Job) -> None:
    if job.settings.privacy.adds_noise:
        PrivateGradient(job, tuned=False).check()


def check_methods(settings: Settings, methods: Methods) -> None:
    if settings.privacy.masks and methods.needs_single_updates:
        raise MuskoxError(
            f"The server rule {settings.server.aggregator} needs each site's own update, which "
            "privacy.secure_aggregation hides. Use a rule that works on sums, as the default does."
        )
    if not settings.privacy.adds_noise:
        return
    extras.require("privacy")
    sends = type(methods.objective).send is not Objective.send
    for kind, method in (("objective", methods.objective), ("attack", methods.attack)):
        if method is not None and (not method.per_example or (sends and kind == "objective")):
            raise MuskoxError(
                f"privacy.epsilon cannot cover the {kind} {method.label}: it sends sums of its "
                "own, or does not say that it treats each image by itself (`per_example`). Use "
                f"another {kind}."
            )
