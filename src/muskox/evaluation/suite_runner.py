"""Running a suite: its attacks in turn, the checks for masked gradients, and accuracy by eps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from muskox.attacks.gradient.losses import margins
from muskox.attacks.scoring.threat import Threat
from muskox.config.settings import EvaluationSettings
from muskox.config.values import AUTO
from muskox.data.images import Images
from muskox.evaluation import diagnostics, plugin_attacks, suites
from muskox.evaluation.attack_runner import AttackRunner
from muskox.evaluation.diagnostics import FLAT_SHARE, Upset
from muskox.evaluation.metrics import Predictions, accuracy, wilson
from muskox.evaluation.suites import Chain, Kind, SuiteAttack
from muskox.evaluation.target import PROBED, Target
from muskox.events import note
from muskox.store.evaluations import AttackRow, EpsRow, Evaluation, Finding

_EPS_BELOW, _EPS_ABOVE = (0.25, 0.5, 0.75), (1.5, 2.0)
_MORE_PATIENCE = 4  # images, for each success


@dataclass(frozen=True, kw_only=True)
class AttackPlan:
    suite: str
    threat: Threat
    samples: int  # the first so many images are attacked
    attacks: Sequence[str] = ()
    plugins: Mapping[str, SuiteAttack] = field(default_factory=dict)  # among the attacks
    stride: float = 0.25
    queries: int | None = None
    seed: int = 0
    may_round: bool = True  # in an attack's search, on a large model

    @classmethod
    def from_settings(
        cls, options: EvaluationSettings, threat: Threat, samples: int, stride: float, seed: int = 0
    ) -> Self:
        return cls(
            suite=options.suite,
            threat=threat,
            samples=samples,
            attacks=options.attacks,
            plugins=plugin_attacks.load(options),
            stride=stride,
            queries=None if options.queries == AUTO else options.queries,
            seed=seed,
        )

    @property
    def has_attacks(self) -> bool:
        return self.suite != "none" or bool(self.attacks)

    @property
    def is_quick(self) -> bool:
        return self.suite == "quick" and not self.attacks and bool(self.threat.eps)


class SuiteRunner:
    def __init__(
        self,
        target: Target,
        surrogate: Target | None,
        images: Images,
        clean: Predictions,
        plan: AttackPlan,
        cache: Path | None,
    ) -> None:
        self._target, self._clean, self._plan = target, clean, plan
        self._sample = images.take(slice(plan.samples))
        self._chains = suites.build_chains(
            plan.suite,
            plan.attacks,
            stride=plan.stride,
            queries=plan.queries,
            transfer=bool(surrogate),
            plugins=plan.plugins,
            norm=plan.threat.norm,
        )
        x, y = self._sample.batch(slice(min(PROBED, target.batch_size)), target.device)
        self._flat = diagnostics.measure_flat_share(target, x, y)
        self._is_quick = plan.is_quick and not plan.threat.is_sparse
        self._is_triaged = self._is_quick and self._flat <= FLAT_SHARE
        self._triage = suites.FOR_LARGE if target.is_large else suites.FOR_SMALL
        self._runner = AttackRunner(
            target, surrogate, self._sample, plan.seed, cache, may_round=plan.may_round
        )
        self._worst_odds: Tensor | None = None
        self._correct = clean.correct[: plan.samples]
        self._robust = self._correct.clone()  # right under every attack so far
        self._methods_run: set[str] = set()  # on the model itself, and with a gradient to follow
        self._rows: list[AttackRow] = []
        self._upsets: list[Upset] = []
        self._masking: list[Finding] = []

    def run(self, names: Sequence[str]) -> tuple[Evaluation, Predictions]:
        """The result, and what the model takes each image of the sample for under attack."""
        plan, sample = self._plan, self._sample
        for chain in self._chains:
            if self._is_triaged and chain.attacks == suites.QUICK:
                self._run_triaged()
            else:
                self._run_chain(chain)
        if not plan.threat.is_sparse:  # there, a search is expected to beat the gradient
            self._compare_lone_attacks()
            self._probe_survivors()
        warnings = [*self._diagnose(names)]
        if self._masking and self._is_quick:
            self._go_without_gradients()
        attacked = self._predict_under_attack()
        return Evaluation(
            clean=self._clean.accuracy,
            images=len(self._clean.labels),
            robust=accuracy(self._robust),
            interval=wilson(int(self._robust.sum()), len(sample)),
            withstood="".join(map(str, self._robust.int().tolist())),
            samples=len(sample),
            suite="custom" if plan.attacks else plan.suite,
            eps=plan.threat.eps,
            norm=plan.threat.norm,
            warnings=warnings,
            attacks=self._rows,
            by_eps=self._measure_by_eps(),
        ), attacked

    def _attack(self, attack: SuiteAttack, marked: Tensor, threat: Threat | None = None) -> Tensor:
        """Marks those of the marked images that survive."""
        needs_gradient = attack.kind in {Kind.ONE_STEP, Kind.ITERATED} and not attack.transfer
        if needs_gradient and not self._target.tracks_gradients:
            return marked
        if not attack.transfer and not (needs_gradient and self._flat == 1):
            self._methods_run.add(attack.method)
        return self._runner.run(attack, threat or self._plan.threat, marked)

    def _run_chain(self, chain: Chain) -> None:
        survivors, attacks = self._correct, list(chain.attacks)
        if self._flat > FLAT_SHARE and chain.attacks == suites.AUTOATTACK:
            attacks.insert(-1, suites.DIFFERENCES)
        for position, attack in enumerate(attacks):
            if self._flat == 1 and position and attack.kind == Kind.ITERATED:
                continue  # a thousand more steps along a gradient of zero would find nothing
            before, survivors = survivors, self._attack(attack, survivors)
            if position and attack.kind == Kind.BLACK_BOX and not self._plan.threat.is_sparse:
                broken = int(before.sum() - survivors.sum())
                self._upsets.append(Upset(attack.label, broken, len(self._sample)))
            if chain.label is None:
                self._add_row(attack.label, attack, survivors, alone=position == 0)
        if chain.label is not None:
            self._add_row(chain.label, attacks[0], survivors, alone=True)

    def _run_triaged(self) -> None:
        """A short attack on every image, then APGD on those left nearest to a wrong answer."""
        threat, labels, first = self._plan.threat, self._sample.labels, self._triage.first
        self._worst_odds = odds = self._runner.find_worst_odds(first, threat)
        self._runner.wrong_classes(threat).copy_(odds.argmax(1).where(odds.argmax(1) != labels, -1))
        survivors = self._correct & (odds.argmax(1) == labels)
        self._add_row(first.label, first, survivors, alone=True)
        for attack in self._triage.on_the_nearest:
            survivors = self._attack_nearest(attack, survivors, odds)
            self._add_row(f"{attack.label}, on the nearest", attack, survivors, alone=False)

    def _attack_nearest(self, attack: SuiteAttack, survivors: Tensor, odds: Tensor) -> Tensor:
        """It stops once it has failed on so many in a row. Each success makes it more patient."""
        nearest = margins(odds, self._sample.labels).argsort(descending=True, stable=True)
        queue, done, due = nearest[survivors[nearest]], 0, self._triage.patience
        while done < due and len(rows := queue[done : max(due, done + self._triage.at_once)]):
            tried = torch.zeros_like(survivors).index_fill_(0, rows, True)
            survivors = survivors & ~tried | self._attack(attack, tried)
            done, fallen = done + len(rows), (~survivors[queue]).nonzero()[:, 0].tolist()
            due = max(fallen, default=-1) + 1 + self._triage.patience + _MORE_PATIENCE * len(fallen)
        return survivors

    def _go_without_gradients(self) -> None:
        """Where they mislead, `quick` goes on to two attacks that need none."""
        note("The model's gradients mislead, so attacks that need none take on the survivors.")
        odds = self._clean.odds if self._worst_odds is None else self._worst_odds
        for attack in (suites.DIFFERENCES, suites.LONG_SQUARE):
            if self._target.is_large and odds is not None:
                left = self._attack_nearest(attack, self._robust, odds[: len(self._sample)])
            else:
                left = self._attack(attack, self._robust)
            self._add_row(attack.label, attack, left, alone=False)

    def _add_row(self, name: str, attack: SuiteAttack, survivors: Tensor, *, alone: bool) -> None:
        self._robust &= survivors
        kind = "ensemble" if name == "AutoAttack" else attack.kind.value
        kind = "transfer" if attack.transfer else kind
        self._rows.append(
            AttackRow(name=name, kind=kind, accuracy=accuracy(survivors), alone=alone)
        )

    def _compare_lone_attacks(self) -> None:
        count, lone = len(self._sample), {row.name: row for row in self._rows if row.alone}
        iterated = [row for row in self._rows if row.kind == "iterated"]
        strongest = min(iterated, key=lambda row: row.accuracy, default=None)
        for name, row in lone.items():
            rival = strongest or (
                lone.get(name.removesuffix(", transfer")) if row.kind == "transfer" else None
            )
            if rival and row.kind not in {"iterated", "ensemble", Kind.PLUGIN.value}:
                lead = round((rival.accuracy - row.accuracy) * count)
                self._upsets.append(Upset(name, lead, count, rival.name))

    def _probe_survivors(self) -> None:
        """Cheap attacks that should find nothing new. What they do find counts."""
        if self._plan.attacks or self._plan.suite not in {"quick", "standard"}:
            return
        self._probe(suites.FGSM, self._robust.clone())
        if self._plan.suite == "quick":
            count = self._triage.probed if self._is_triaged else PROBED
            self._probe(suites.SHORT_SQUARE, _keep_first(self._robust, count))

    def _probe(self, attack: SuiteAttack, tried: Tensor) -> None:
        if torch.equal(self._attack(attack, tried), tried):
            return
        # What breaks some of the first few survivors will break some of the others.
        before, left = int(self._robust.sum()), self._attack(attack, self._robust)
        self._upsets.append(Upset(attack.label, before - int(left.sum()), before))
        self._add_row(attack.label, attack, left, alone=False)

    def _predict_under_attack(self) -> Predictions:
        plan, clean = self._plan, self._clean.take(torch.arange(len(self._sample)))
        if not plan.threat.eps:
            return clean
        broken, odds = self._correct & ~self._robust, None
        classes = torch.where(broken, self._runner.wrong_classes(plan.threat), clean.classes)
        is_thorough = not plan.attacks and plan.suite != "flats"
        if (
            clean.odds is not None
            and is_thorough
            and self._flat <= FLAT_SHARE
            and not self._masking
        ):
            odds = self._worst_odds
            if odds is None:
                odds = self._runner.find_worst_odds(suites.FOR_AUC, plan.threat)
        return Predictions(clean.labels, classes, odds)

    def _diagnose(self, names: Sequence[str]) -> Iterator[Finding]:
        if collapse := diagnostics.check_collapse(self._clean, names):
            yield collapse
        yield from diagnostics.check_outputs(self._target)
        # Finite differences stand in for APGD-T where there is no gradient.
        strong = bool(self._methods_run & {"apgd-t", "differences", "rivals"})
        planned = {a.method for chain in self._chains for a in chain.attacks if not a.transfer}
        if self._plan.threat.eps and not collapse:
            thorough = self._is_quick or (strong and "square" in planned)
            signs = self._flat, self._measure_unbounded(), self._upsets
            self._masking = [*diagnostics.check_gradients(*signs, thorough)]
            yield from self._masking
        if "fab-t" in planned:
            yield from diagnostics.check_targets(self._target.classes)
        if self._plan.threat.is_sparse:
            yield diagnostics.NO_STANDARD_SUITE
        elif not (strong or self._is_quick or (collapse and "apgd-t" in planned)):
            yield diagnostics.warn_of_weak_suite(has_gradient=self._flat < 1)

    def _measure_unbounded(self) -> float:
        """The share of some survivors that stay right even when any image is allowed."""
        tried = _keep_first(self._robust)
        left = self._attack(replace(suites.MARGIN, stride=0.1, steps=50), tried, Threat(1.0))
        return int(left.sum()) / int(tried.sum()) if left.sum() > 1 else 0.0

    def _measure_by_eps(self) -> list[EpsRow]:
        """Balls are nested, so each point attacks only the images that the others leave open."""
        threat, survivors = self._plan.threat, self._robust
        curve, broken = {0.0: accuracy(self._correct)}, self._correct & ~self._robust
        attack = self._triage.for_other_eps if self._is_triaged else suites.MARGIN
        for eps in threat.multiples(_EPS_BELOW):
            broken = self._attack(attack, broken, replace(threat, eps=eps))
            curve[eps] = accuracy(broken | self._robust)
        curve[threat.eps] = accuracy(self._robust)
        for eps in threat.multiples(_EPS_ABOVE):
            survivors = self._attack(attack, survivors, replace(threat, eps=eps))
            curve[eps] = accuracy(survivors)
        return [EpsRow(eps=eps, accuracy=share) for eps, share in curve.items()]


def _keep_first(marks: Tensor, count: int = PROBED) -> Tensor:
    return marks & (marks.cumsum(0) <= count)
