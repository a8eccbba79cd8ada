"""Scoring a run's model as its settings ask, and keeping the result in its folder."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from muskox import machine, rng
from muskox.config.resolved import Resolved
from muskox.config.settings import EvaluationSettings, Settings, replace
from muskox.config.values import AUTO, radius
from muskox.data import transforms
from muskox.data.images import Images
from muskox.documents import digest
from muskox.errors import MuskoxError
from muskox.evaluation import evaluator, gradient_attacks, outside_attacks, suites
from muskox.evaluation.answers import Answers
from muskox.evaluation.runs import surrogates
from muskox.evaluation.runs.held_out import HeldOut, used_in_training
from muskox.evaluation.runs.surrogates import TrainOther
from muskox.evaluation.score import wilson
from muskox.evaluation.target import Target
from muskox.evaluation.threat import Named, Threat, margin
from muskox.events import warn
from muskox.store.evaluations import ClassRow, EarlierRound, Evaluation, Finding, SiteRow, Tallies
from muskox.store.records import ExamplesMark
from muskox.store.run_folder import RunFolder

_SAMPLES, _FEWER_SAMPLES = 1000, 500
_EXAMPLES = 6
_NORMS = {
    "l2": "L2 norm needs an eps of its own, such as 0.5",
    "patch": "patch needs an eps of its own: its share of each side, such as 0.2",
    "l0": "L0 norm needs an eps of its own: a number of pixels, such as 1",
}
_UNCHECKED = Finding(
    code="overlap-unknown",
    message="muskox has no list of this model's training images, so it cannot check that these "
    "were not among them. If they were, the figures are too high.",
)


def check(settings: Settings) -> None:
    """Whatever scoring would refuse is refused now, and not after hours of training."""
    options = settings.evaluation
    if options.eps == AUTO and options.norm != "linf":
        raise MuskoxError(f"The {_NORMS[options.norm]}. Give evaluation.eps or --eps.")
    if options.eps != AUTO:
        radius(options.eps, options.norm)
    if options.alone and (options.augment or not settings.data.labelled):
        raise MuskoxError("evaluation.alone needs labels, and no evaluation.augment.")
    suites.check(options.suite, options.attacks, options.norm)
    outside_attacks.named(options.attacks, options.options)
    surrogates.named(settings)


def at_each(settings: Resolved, sizes: Sequence[float]) -> list[Resolved]:
    """The settings with each eps in turn, or as they are for none. All are checked."""
    every = [
        replace(settings, evaluation=replace(settings.evaluation, eps=eps)) for eps in sizes
    ] or [settings]
    for each in every:
        check(each)
    return every


def threat_of(settings: Resolved) -> Threat:
    options = settings.evaluation
    return Threat(settings.attack.eps if options.eps == AUTO else options.eps, options.norm)


def stride_of(settings: Resolved) -> float:
    """FatCC scores with its training step. A few-step recipe's step is too coarse for that."""
    attack, asked = settings.attack, settings.evaluation.step
    if asked != AUTO and (eps := threat_of(settings).eps):
        return asked / eps
    return min(0.25, attack.step / attack.eps) if attack.eps and attack.step else 0.25


def samples(settings: Resolved, images: int) -> int:
    """Fewer by default for the demo, and for a pretrained model, whose passes are dear."""
    usual = (
        _FEWER_SAMPLES
        if settings.model.pretrained or settings.data.source == "sample"
        else _SAMPLES
    )
    return min(
        images, usual if settings.evaluation.samples == AUTO else settings.evaluation.samples
    )


class Scorer:
    def __init__(
        self,
        folder: RunFolder,
        settings: Resolved,
        model: Named,
        held: HeldOut,
        train: TrainOther | None,
        tallies: bool = False,
    ) -> None:
        """`train` makes a surrogate, where one is asked for and the training images are here."""
        self._folder, self._settings, self._model, self._held = folder, settings, model, held
        self._device, self._tallies = machine.device(settings.device), tallies
        self._surrogate = surrogates.surrogate(folder, settings, model, train)

    def final(self, rounds: int) -> Evaluation:
        held, options = self._held, self._settings.evaluation
        found = self._measured(self._model, rounds)
        is_test = held.name == "test"
        if is_test and (copies := int(used_in_training(self._folder, held.images).sum())):
            found = found.changed(warnings=[*found.warnings, _leak(copies, len(held.images))])
        if not len(self._folder.seen()):
            found = found.changed(warnings=[*found.warnings, _UNCHECKED])
        asked = options.asked() | {"surrogate": found.surrogate or "none"}
        other_data = None if held.name == options.on else held.name
        self._folder.save_evaluation(f"{found.suite}-{digest([asked, other_data])[:8]}", found)
        return found

    def of_round(self, round_: int) -> Evaluation | None:
        """None where that round's weights were not kept."""
        if (weights := self._folder.kept_round(round_)) is None:
            return None
        then = copy.deepcopy(self._model)
        assert isinstance(then, nn.Module)
        then.load_state_dict(weights, strict=False)
        return self._measured(then, round_)

    def earlier_rounds(self) -> list[EarlierRound]:
        rounds, last = self._settings.rounds, self._settings.evaluation.last
        wanted = range(max(1, rounds - last + 1), rounds)
        found = [EarlierRound(**dict(each)) for each in map(self.of_round, wanted) if each]
        if len(found) < len(wanted):
            warn(
                f"evaluation.last is {last}, but this run was trained with less, so only "
                f"{len(found) + 1} of its rounds could be scored. Train a new run for the rest."
            )
        return found

    def _measured(self, model: Named, rounds: int) -> Evaluation:
        options, device = self._settings.evaluation, self._device
        images, (name, other) = _augmented(self._held.images, options), self._surrogate
        terms = {
            "rounds": rounds,
            "on": self._held.name,
            "left_out": self._held.left_out,
            "augment": options.augment,
            "surrogate": name,
            "backdoor": self._backdoor(model),
        }
        if options.suite == "none" and not options.attacks:
            with rng.borrowed(0, device):
                target = Target(model, images.batch(slice(2), device)[0])
                clean = evaluator.answered(target, images)
            figures = clean.figures(model.class_names)
            by_class = [
                ClassRow(name=r.name, images=r.images, clean=r.sensitivity, samples=0, robust=None)
                for r in figures.classes
            ]
            found = {"clean": figures.accuracy, "images": len(images), "clean_figures": figures}
            more = self._breakdowns(images, clean, None) | {"by_class": by_class}
            return Evaluation.model_validate(terms | found | more)
        examined = evaluator.examined(
            model,
            images,
            _plan(self._settings, len(images)),
            device,
            class_names=model.class_names,
            surrogate=other,
            cache=self._folder.attack_cache,
        )
        more = self._breakdowns(images, examined.clean, examined.attacked)
        return Evaluation.model_validate(terms | asdict(examined.score) | more)

    def _backdoor(self, model: Named) -> float | None:
        """Of the images of other classes, the share that the trigger turns into the target."""
        hostile, images = self._settings.hostile, self._held.images
        if hostile.kind != "backdoor" or not (others := images.labels != hostile.target).any():
            return None
        with rng.borrowed(0, self._device):
            target = Target(model, images.batch(slice(2), self._device)[0])
            given = evaluator.predict(target, images.take(others), transforms.with_trigger)
        return int((given == hostile.target).sum()) / len(given)

    def _breakdowns(
        self, images: Images, clean: Answers, attacked: Answers | None
    ) -> dict[str, Any]:
        rows, names = [], self._model.class_names
        for number in [] if images.sites is None else images.sites.unique().tolist():
            if number >= 0:
                own = images.sites == number
                under = attacked and attacked.take(own[: len(attacked.labels)])
                rows.append(_site_row(self._held.sites[number], clean.take(own), under, names))
        if not self._tallies:
            return {"by_site": rows}
        tallies = Tallies(clean=clean.tally(), attacked=attacked.tally() if attacked else None)
        return {"by_site": rows, "tallies": tallies}

    def save_examples(self, rounds: int) -> None:
        """A few images that the model gets right, and what PGD makes of them, for the report."""
        settings, device = self._settings, self._device
        if not settings.report.images or settings.evaluation.suite == "none":
            self._folder.drop_examples()
            return
        threat = threat_of(settings)
        with rng.borrowed(0, device):
            candidates = self._held.images.take(slice(4 * _EXAMPLES))
            target = Target(self._model, candidates.batch(slice(None), device)[0])
            wrong = evaluator.predict(target, candidates) != candidates.labels
            shown = candidates.take(wrong.int().argsort(stable=True)[:_EXAMPLES])
            parts = [
                _examples(target, x, y, threat) for x, y in shown.batches(target.batch_size, device)
            ]
        tensors = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        mark = ExamplesMark(rounds=rounds, eps=threat.eps, norm=threat.norm)
        self._folder.save_examples(tensors, mark)


def _site_row(site: str, clean: Answers, attacked: Answers | None, names: list[str]) -> SiteRow:
    figures = clean.figures(names)
    row = SiteRow(
        site=site,
        has_model=True,
        images=figures.images,
        clean=figures.accuracy,
        clean_interval=figures.interval,
        balanced=figures.balanced,
        classes=figures.classes,
    )
    if attacked is None or not (count := len(attacked.labels)):
        return row
    right = int((attacked.given == attacked.labels).sum())
    return row.changed(robust=right / count, samples=count, interval=wilson(right, count))


def _leak(copies: int, images: int) -> Finding:
    return Finding(
        code="seen-in-training",
        message=f"{copies:,} of the {images:,} test images are exact copies of images that "
        "training used, so the figures may be too high. Remove the copies, and train again.",
    )


def _augmented(images: Images, options: EvaluationSettings) -> Images:
    if not options.augment:
        return images
    copies = images.with_copies(
        [transforms.STRENGTHS[kind] for kind in sorted(set(options.augment))]
    )
    return copies.take(torch.randperm(len(copies), generator=rng.generator(0, "augment")))


def _plan(settings: Resolved, images: int) -> evaluator.AttackPlan:
    options = settings.evaluation
    return evaluator.AttackPlan(
        suite=options.suite,
        threat=threat_of(settings),
        samples=samples(settings, images),
        attacks=options.attacks,
        outside=outside_attacks.named(options.attacks, options.options),
        stride=stride_of(settings),
        queries=None if options.queries == AUTO else options.queries,
    )


def _examples(target: Target, x: Tensor, y: Tensor, threat: Threat) -> dict[str, Tensor]:
    attacked = x.clone()
    if target.tracks_gradients:
        attacked = gradient_attacks.pgd(
            target, x, y, threat, steps=20, step=threat.eps / 4, loss=margin, stop_early=False
        )
    before, after = target(x).argmax(1), target(attacked).argmax(1)
    return {"clean": x, "attacked": attacked, "labels": y, "before": before, "after": after}
