"""Scoring a run's model as its settings ask, and keeping the result in its folder."""

import copy
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from muskox import machine, rng, transforms
from muskox.attacks.gradient.losses import margin
from muskox.attacks.scoring.threat import Threat, pgd
from muskox.config.recipes import DATA_SETS
from muskox.config.resolved import Resolved
from muskox.config.settings import Settings, replace
from muskox.config.values import AUTO, pick, radius, show_radius
from muskox.data.images import Images
from muskox.documents import digest
from muskox.errors import MuskoxError
from muskox.evaluation import evaluator, plugin_attacks, suites
from muskox.evaluation.metrics import classify
from muskox.evaluation.runs import surrogates
from muskox.evaluation.runs.held_out import HeldOut
from muskox.evaluation.runs.surrogates import NamedClasses, TrainOther
from muskox.evaluation.suite_runner import AttackPlan
from muskox.evaluation.target import Target
from muskox.events import warn
from muskox.store.evaluations import EarlierRound, Evaluation, Finding
from muskox.store.records import ExamplesMark, RunRecord
from muskox.store.run_folder import RunFolder

_SAMPLES, _FEWER_SAMPLES = 1000, 500
_EXAMPLES = 6
_NEEDS_EPS = {
    "l2": "L2 norm needs an eps of its own, such as 0.5",
    "patch": "patch needs an eps of its own: its share of each side, such as 0.2",
    "l0": "L0 norm needs an eps of its own: a number of pixels, such as 1",
}
_OVERLAP_UNKNOWN = Finding(
    code="overlap-unknown",
    message="muskox has no list of this model's training images, so it cannot check that these "
    "were not among them. If they were, the figures are too high.",
)


def check(settings: Settings) -> None:
    """Whatever scoring would refuse is refused now, and not after hours of training."""
    options = settings.evaluation
    if options.eps == AUTO and options.norm != "linf":
        raise MuskoxError(f"The {_NEEDS_EPS[options.norm]}. Give evaluation.eps or --eps.")
    if options.eps != AUTO:
        radius(options.eps, options.norm)
    if options.alone and (options.augment or not settings.data.labelled):
        raise MuskoxError("evaluation.alone needs labels, and no evaluation.augment.")
    suites.check(options.suite, options.attacks, options.norm)
    plugin_attacks.load(options)
    surrogates.choose(settings)


def with_each_eps(settings: Resolved, sizes: Sequence[float]) -> list[Resolved]:
    """The settings with each eps in turn, or as they are for none. All are checked."""
    every = [
        replace(settings, evaluation=replace(settings.evaluation, eps=eps)) for eps in sizes
    ] or [settings]
    for each in every:
        check(each)
    return every


def choose_threat(settings: Resolved) -> Threat:
    options = settings.evaluation
    return Threat(pick(options.eps, settings.attack.eps), options.norm)


def choose_stride(settings: Resolved) -> float:
    """FatCC scores with its training step. A few-step recipe's step is too coarse for that."""
    attack, asked = settings.attack, settings.evaluation.step
    if asked != AUTO and (eps := choose_threat(settings).eps):
        return asked / eps
    return min(0.25, attack.step / attack.eps) if attack.eps and attack.step else 0.25


def shows_images(settings: Settings) -> bool:
    """A report gets passed on, so only a public data set's are in it unasked."""
    return pick(settings.report.images, settings.data.source in DATA_SETS)


def count_samples(settings: Resolved, images: int) -> int:
    """Fewer by default for the demo, and for a pretrained model, which is slow to attack."""
    if settings.evaluation.samples != AUTO:
        return min(images, settings.evaluation.samples)
    is_backbone = settings.training.optimizer == "muon" and settings.model.name != "cnn"
    is_fewer = settings.model.pretrained or is_backbone or settings.data.source == "sample"
    return min(images, _FEWER_SAMPLES if is_fewer else _SAMPLES)


class Scorer:
    def __init__(
        self,
        folder: RunFolder,
        settings: Resolved,
        model: NamedClasses,
        held: HeldOut,
        train: TrainOther | None,
        tallies: bool = False,
    ) -> None:
        """`train` makes a surrogate, where one is asked for and the training images are here."""
        self._folder, self._settings, self._model, self._held = folder, settings, model, held
        self._device, self._tallies = machine.device(settings.device), tallies
        self._surrogate = surrogates.load_or_train(folder, settings, model, train)

    def score_final(self, rounds: int, trade: float = 0) -> Evaluation:
        """`trade` is the one that the model was mixed for."""
        held, options = self._held, self._settings.evaluation
        found = self.evaluate(self._model, rounds)
        overlap = [] if self._folder.seen() else [_OVERLAP_UNKNOWN]
        warnings = [*found.warnings, *overlap, *warn_if_lowered(self._folder.record())]
        found = found.changed(trade=trade, warnings=warnings)
        asked = options.asked() | {"surrogate": found.surrogate or "none"}
        asked |= {"trade": trade} if trade else {}
        other_data = None if held.name == options.on else held.name
        self._folder.save_evaluation(f"{found.suite}-{digest([asked, other_data])[:8]}", found)
        return found

    def score_round(self, round_: int) -> Evaluation | None:
        """None where that round's weights were not kept."""
        if (weights := self._folder.kept_round(round_)) is None:
            return None
        earlier = copy.deepcopy(self._model)
        assert isinstance(earlier, nn.Module)
        earlier.load_state_dict(weights, strict=False)
        return self.evaluate(earlier, round_)

    def score_earlier_rounds(self) -> list[EarlierRound]:
        rounds, last = self._settings.rounds, self._settings.evaluation.last
        wanted = range(max(1, rounds - last + 1), rounds)
        found = [EarlierRound(**dict(each)) for each in map(self.score_round, wanted) if each]
        if len(found) < len(wanted):
            warn(
                f"evaluation.last is {last}, but this run was trained with less, so only "
                f"{len(found) + 1} of its rounds could be scored. Train a new run for the rest."
            )
        return found

    def evaluate(self, model: NamedClasses, rounds: int) -> Evaluation:
        settings, held, (name, surrogate) = self._settings, self._held, self._surrogate
        options, hostile = settings.evaluation, settings.hostile
        images = _augment(held.images, options.augment)
        count, threat = count_samples(settings, len(images)), choose_threat(settings)
        plan = AttackPlan.from_settings(options, threat, count, choose_stride(settings))
        return evaluator.evaluate(
            model,
            images,
            dataclasses.replace(plan, may_round=settings.backend != "eager"),
            self._device,
            class_names=model.class_names,
            site_names=held.sites,
            surrogate=surrogate,
            cache=self._folder.attack_cache,
            backdoor=(held.images, hostile.target) if hostile.kind == "backdoor" else None,
            with_tallies=self._tallies,
            is_foreign=bool((record := self._folder.record()) and record.outside),
        ).changed(
            rounds=rounds,
            on=held.name,
            left_out=held.left_out,
            augment=options.augment,
            surrogate=name,
        )

    def save_examples(self, rounds: int) -> None:
        """A few images that the model gets right, and what PGD makes of them, for the report."""
        settings, device = self._settings, self._device
        if not shows_images(settings) or settings.evaluation.suite == "none":
            self._folder.drop_examples()
            return
        threat = choose_threat(settings)
        with rng.fork(0, device):
            candidates = self._held.images.take(slice(4 * _EXAMPLES))
            target = Target(self._model, candidates.batch(slice(None), device)[0])
            wrong = classify(target, candidates) != candidates.labels
            shown = candidates.take(wrong.int().argsort(stable=True)[:_EXAMPLES])
            batches = shown.batches(target.batch_size, device)
            parts = [_attack_examples(target, x, y, threat) for x, y in batches]
        tensors = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        mark = ExamplesMark(rounds=rounds, eps=threat.eps, norm=threat.norm)
        self._folder.save_examples(tensors, mark)


def warn_if_lowered(record: RunRecord | None) -> list[Finding]:
    if not (record and (lowered := record.lowered)):
        return []
    usual = choose_threat(record.settings).eps
    message = (
        f"The model was trained for eps {show_radius(usual * lowered.share)}, and is not robust at "
        f"the usual {show_radius(usual)}. At that, it was of no use on validation images."
    )
    return [Finding(code="eps-lowered", message=message)]


def _augment(images: Images, kinds: Sequence[str]) -> Images:
    if not kinds:
        return images
    groups = torch.full_like(images.labels, -1) if images.groups is None else images.groups
    own = groups.max() + 1 + torch.arange(len(images))  # an image's copies are no new evidence
    images = dataclasses.replace(images, groups=groups.where(groups >= 0, own))
    copies = images.with_copies([transforms.STRENGTHS[kind] for kind in sorted(set(kinds))])
    return copies.take(torch.randperm(len(copies), generator=rng.generator(0, "augment")))


def _attack_examples(target: Target, x: Tensor, y: Tensor, threat: Threat) -> dict[str, Tensor]:
    attacked = x.clone()
    if target.tracks_gradients:
        attacked = pgd(target, x, y, threat, steps=20, stride=0.25, loss=margin, stop_early=False)
    before, after = target(x).argmax(1), target(attacked).argmax(1)
    return {"clean": x, "attacked": attacked, "labels": y, "before": before, "after": after}
