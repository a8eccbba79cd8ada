"""What a run says before its first round."""

from pathlib import Path

from rich.filesize import decimal

from muskox import events
from muskox.config.recipes import Recipe
from muskox.config.resolved import Resolved
from muskox.config.settings import Settings
from muskox.config.values import AUTO, UNLABELLED, show_radius
from muskox.data.decoders import windowing
from muskox.errors import counted, some
from muskox.evaluation.runs import scorer
from muskox.events import note, warn
from muskox.methods import registry
from muskox.models import factory, timm_models
from muskox.state import ADVISER_SCORE, MAY_MIRROR, State, size, strip_prefix
from muskox.store.records import RunRecord
from muskox.training.codecs import compress, steps
from muskox.training.job import Job
from muskox.training.measurements.adviser import find_accuracy
from muskox.training.setup import time_estimate
from muskox.training.setup.run_data import RunData


def announce(
    job: Job, record: RunRecord, run_data: RunData, recipe: Recipe, done: int, out: Path
) -> None:
    settings = job.settings
    note(_data_line(record, settings.clients))
    if picked := _describe_choices(recipe.settings, settings):
        note(f"Picked: {picked}. Change any with --set.")
    if settings.privacy.adds_noise:
        _mention_privacy(settings, run_data)
    if not done:
        _mention_untrained_classes(settings, record)
        idle = job.methods.idle & registry.drop_defaults(recipe.typed).keys()
        if idle and not record.site:
            note(f"These have no effect under {record.method}, as it is set: {some(sorted(idle))}.")
        where = f" on {job.device}" * bool(run_data.shards)
        note(f"Training {record.method}{where} into {out}.")
    elif done < settings.rounds:
        note(f"Resuming {out} after round {done} of {settings.rounds}.")
    else:
        note(f"{out} has finished its {done} rounds.")


def _describe_choices(given: Settings, settings: Resolved) -> str:
    """The main choices that were left to muskox."""
    model, data, training = settings.model, settings.data, settings.training
    height, width = settings.image_size
    seen = model.enlarge_size(settings.image_size)
    split = f"Dirichlet {data.dirichlet:g}" if data.split == "dirichlet" else data.split
    window, scored, epochs = windowing.from_setting(data.window), settings.evaluation.eps, ""
    if settings.schedule.sampled == 1 != given.schedule.sampled:
        epochs = f"one client a round, for {training.epochs} epochs"
    elif training.fraction < 1 and not settings.samples_by_rate:
        epochs = f"{training.fraction:.1%} of each client's images in a round"
    elif training.epochs != 1 and not training.steps:
        epochs = f"{training.epochs} epochs a round, as clients are small"
    stages = f"its first {model.stages} stages" * (model.stages < timm_models.STAGES)
    optimizer = f"optimiser {training.optimizer}" * (training.optimizer != "sgd")
    choices = [
        (given.model.name, f"model {model.name}" + ", pretrained" * model.pretrained),
        (given.model.stages, stages),
        (given.image_size, f"image size {height}x{width}"),
        (given.model.enlarge, f"seen at {seen[0]}x{seen[1]}" * (model.enlarge != 1)),
        (given.data.window, f"window {windowing.show(window)}" if window else ""),
        (given.data.split, f"split {split.replace('folders', 'by site')}"),
        (given.attack.eps, f"eps {show_radius(settings.attack.eps)}"),
        (given.evaluation.eps, "" if scored == AUTO else f"scored at {show_radius(scored)}"),
        (given.attack.name, f"attack {settings.attack.name}"),
        (given.training.optimizer, optimizer),
        (given.training.epochs, epochs),
    ]
    said = [text for asked, text in choices if text and asked == AUTO]
    if given.model.adviser == "none" != model.adviser:
        said.append(f"adviser {model.adviser}")
    return "; ".join(said)


def _mention_privacy(settings: Resolved, run_data: RunData) -> None:
    privacy, most = settings.privacy, max(map(len, run_data.shards), default=0)
    is_by_group = privacy.unit == "group" and run_data.record.groups
    unit = "patient or other group" if is_by_group else "image"
    rate = f" A round takes {settings.training.fraction:.1%} of them." * settings.samples_by_rate
    note(
        f"Differential privacy for each {unit}: up to epsilon {privacy.epsilon:g} at delta "
        f"{privacy.delta:g}.{rate} No loss is reported."
    )
    if privacy.delta * most > 1:
        warn(f"privacy.delta is over 1 in {most:,}, a client's images, which is weak. Lower it.")


def _mention_untrained_classes(settings: Resolved, record: RunRecord) -> None:
    counts = [*map(sum, zip(*record.data.class_counts, strict=True))]
    lacking = [name for name, count in zip(record.classes, counts, strict=False) if not count]
    if lacking and settings.model.start != "none":
        note(
            f"Keeping the classes {some(lacking)} of model.start, which this data lacks. The "
            "model forgets them as it trains, so train briefly, or add some of their images."
        )


def announce_findings(settings: Resolved, before: State, after: State) -> None:
    """What the last round's measurements have shown."""
    score = strip_prefix(ADVISER_SCORE, after.pooled)
    is_new = score and not strip_prefix(ADVISER_SCORE, before.pooled)
    if is_new and (images := score["images"].sum()):
        mirrors = settings.training.flip == AUTO and after.pooled[MAY_MIRROR]
        note(
            f"The adviser gets {find_accuracy(score):.1%} of {int(images):,} validation "
            "images right, and is not robust. Compare the robust model with that."
            + " Mirroring changes none of its classes, so training mirrors images."
            * bool(mirrors)
        )
    if after.eps_share < before.eps_share:
        eps = scorer.choose_threat(settings).eps
        note(
            f"At eps {show_radius(eps * before.eps_share)} the model is of no use on validation "
            f"images. Going back to {show_radius(eps * after.eps_share)}."
        )


def announce_cost(job: Job, state: State, run_data: RunData) -> None:
    if not (run_data.federation or factory.is_published(job.settings.model.name)):
        return
    whole = size(job.select_sent(state.weights), state.shared)
    rest = whole - 4 * sum(shape.numel() for shape in job.compressed.values())
    down = rest + size(steps.make_zeros(job), compress.make_pooled(job))
    up = rest + compress.count_bytes(job) if job.compresses_changes else whole
    total = 2 * whole + (job.settings.rounds - state.round - 1) * (down + up)
    total += size(job.adviser.backbone_weights()) if job.adviser else 0
    note(
        f"Each round sends {decimal(down)} to each client that trains, and "
        f"{'as much' if up == down else decimal(up)} back: about {decimal(total)} for a client "
        "in all."
    )
    is_simulated = run_data.shards and not run_data.federation and job.device.type == "cpu"
    is_plain = job.capturable and not job.settings.privacy.adds_noise
    if events.are_shown() and is_simulated and is_plain:
        note(time_estimate.describe(job, state, run_data))


def _data_line(record: RunRecord, clients: int) -> str:
    data, classes = record.data, counted(len(record.classes), "class", "classes")
    if record.classes == [UNLABELLED]:
        return f"Data: {data.train:,} images, without labels."
    if record.site:
        held = sum(count > 0 for count in data.class_counts[0])
        where = f"of {held:,} of the federation's {classes}"
    elif record.holdings:
        sites = counted(len(record.holdings), "site")
        where = f"at {sites}, of {classes}: {some(record.classes, 12)}"
    else:
        where = f"of {classes}, across {counted(clients, 'site' if data.sites else 'client')}"
    return (
        f"Data: {data.train:,} training images {where}; {data.validation:,} for validation, "
        f"{data.test:,} for testing."
    )
