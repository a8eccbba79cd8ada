"""The privacy budget: how much noise each round needs, and what has been spent."""

import json
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import filelock
import numpy as np

from muskox import files
from muskox.errors import MuskoxError, counted
from muskox.store.privacy_ledger import Charge, Ledger, LedgerIndex

_ORDERS = (1.25, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, *range(5, 25), 28, 32, 40, 48, 64, 96, 128, 256)
_LEAST_FOR_PRV, _MOST_FOR_PRV, _ERROR = 0.05, 50, 0.005  # the error is a share of epsilon
_SPENT = 0.98  # a plan that spends this much of the budget is kept
_LEAST_NOISE, _MOST_NOISE = 0.3, 1000.0
_NOISE_STEP = 1.002  # noise is taken from a ladder, so that like rounds get the very same
_MOST_GROWTH = 4  # over a run's first noise. An update with more would spoil the others


class OverBudgetError(MuskoxError):
    pass


def epsilon(charges: Iterable[Charge], delta: float) -> float:
    merged = Counter[tuple[float, float]]()
    for each in charges:
        merged[each.noise, each.rate] += each.steps
    history = tuple(sorted((*key, steps) for key, steps in merged.items()))
    return _account(history, delta) if history else 0


@lru_cache(maxsize=4096)
def _account(history: tuple[tuple[float, float, int], ...], delta: float) -> float:
    """Both give upper bounds. PRV's is the tighter, and its grid grows with epsilon."""
    from opacus.accountants import PRVAccountant, RDPAccountant

    loose, tight = RDPAccountant(), PRVAccountant()
    loose.history = tight.history = [*history]
    with warnings.catch_warnings(action="ignore"):  # of an order at the end of the list
        found = max(0.0, float(loose.get_epsilon(delta, _ORDERS)))
        with suppress(ValueError, RuntimeError):  # a delta that is too small for its arithmetic
            if _LEAST_FOR_PRV < found < _MOST_FOR_PRV:
                return min(found, float(tight.get_epsilon(delta, eps_error=_ERROR * found)))
    return found


@cache
def find_gaussian_noise(budget: float, delta: float) -> float:
    """The noise at which one sum of all the images spends the budget (Balle and Wang, 2018)."""
    from scipy.optimize import brentq
    from scipy.special import log_ndtr, ndtr

    def excess(noise: float) -> float:
        half, shift = 1 / (2 * noise), budget * noise
        return float(ndtr(half - shift) - np.exp(budget + log_ndtr(-half - shift)) - delta)

    return float(brentq(excess, 1e-3, _MOST_NOISE))


@dataclass(frozen=True, kw_only=True)
class PrivateRound:
    """One client's round of DP-SGD, and the budget of its run."""

    client: int
    rate: float  # at which each image is sampled
    steps: int
    sums: Sequence[float] = ()  # the noise of each that it sends besides
    later_sums: Sequence[float] = ()
    round: int  # counted from 1
    rounds: int
    epsilon: float
    delta: float


@dataclass(frozen=True)
class Accountant:
    """A simulation's clients each have one, in its run folder. A site has one for all its runs."""

    path: Path
    run: str = ""
    limit: tuple[float, float] | None = None  # a site's epsilon and delta, over all its runs

    def ledger(self) -> Ledger:
        return Ledger.read_if_there(self.path) or Ledger()

    def spent(self, delta: float, *, ever: bool = False) -> float:
        """By the client that has spent most."""
        charges = [c for c in self._list_charges() if ever or c.run == self.run]
        return max((epsilon(each, delta) for each in _by_client(charges).values()), default=0.0)

    def has_spent(self) -> bool:
        return any(charge.run == self.run for charge in self.ledger().charges)

    def plan(self, rounds: Sequence[PrivateRound]) -> list[list[Charge]]:
        """What each will cost: first its steps, with the noise that they need. Nothing is paid."""
        earlier = _by_client(self._list_charges())
        return [self._find_noise(earlier.get(each.client, []), each) for each in rounds]

    def pay(self, charges: list[Charge]) -> None:
        with self._lock():
            self._check_limit(self._list_charges(), charges)  # another run may have paid meanwhile
            self._save(self.ledger().add(charges))

    def link(self, marks: list[str]) -> None:
        """Every ledger on this machine that has one of these marks is then counted with this."""
        path, own = files.state_home() / "ledgers.json", str(self.path.resolve())
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_name(".ledgers.lock")):
                known = (LedgerIndex.read_if_there(path) or LedgerIndex()).marks
                index = LedgerIndex(marks=known | {own: sorted({*known.get(own, []), *marks})})
                files.write(path, json.dumps(index.versioned()), private=True)

    def _list_charges(self) -> list[Charge]:
        index = LedgerIndex.read_if_there(files.state_home() / "ledgers.json") or LedgerIndex()
        marks = {*index.marks.get(own := str(self.path.resolve()), [])}
        others = [Path(p) for p, each in index.marks.items() if p != own and marks & {*each}]
        ledgers = filter(None, map(Ledger.read_if_there, others))
        return self.ledger().charges + [c.changed(run="other") for e in ledgers for c in e.charges]

    def note_unprotected(self) -> None:
        with self._lock():
            if self.run not in (ledger := self.ledger()).unprotected:
                self._save(ledger.changed(unprotected=[*ledger.unprotected, self.run]))

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def _save(self, ledger: Ledger) -> None:
        ledger.write(self.path)
        files.sync_folder(self.path.parent)

    def _find_noise(self, earlier: list[Charge], due: PrivateRound) -> list[Charge]:
        """The least noise under which this round and all that follow it fit the run's budget.

        So a round that is done twice makes the later ones a little noisier.
        """
        own, left = [c for c in earlier if c.run == self.run], due.rounds - due.round + 1
        steps = due.steps * max(1, left)
        rest = Charge(run=self.run, client=due.client, rate=due.rate, noise=0, steps=steps)

        sums = [rest.changed(rate=1, noise=n, steps=1) for n in (*due.sums, *due.later_sums)]

        def spend(noise: float) -> float:
            return epsilon([*own, *sums, rest.changed(noise=noise)], due.delta)

        most = min(_MOST_NOISE, own[0].noise * _MOST_GROWTH) if own else _MOST_NOISE
        rungs = range(int(np.log(most / _LEAST_NOISE) / np.log(_NOISE_STEP)))
        kept = (c.noise for c in own if _SPENT * due.epsilon <= spend(c.noise) <= due.epsilon)
        noise = next(kept, None) or _noise(
            bisect_left(rungs, True, key=lambda rung: spend(_noise(rung)) <= due.epsilon)
        )
        if spend(noise) > due.epsilon:
            ending = f" To end this one here, set rounds={due.round - 1}." * (due.round > 1)
            raise OverBudgetError(
                f"This run has spent epsilon {epsilon(own, due.delta):.3g} of its "
                f"{due.epsilon:g}, which leaves too little for {counted(left, 'more round')}. "
                f"Plan the rounds at the start of a run.{ending}"
            )
        self._check_limit(earlier, [*sums, rest.changed(noise=noise)])
        return [rest.changed(noise=noise, steps=due.steps), *sums[: len(due.sums)]]

    def _check_limit(self, earlier: list[Charge], new: list[Charge]) -> None:
        if self.limit and (total := epsilon([*earlier, *new], self.limit[1])) > self.limit[0]:
            raise OverBudgetError(
                f"This site has spent epsilon {epsilon(earlier, self.limit[1]):.3g}. This run "
                f"would take it to {total:.3g}, and its policy allows {self.limit[0]:g}."
            )


def _noise(rung: int) -> float:
    return _LEAST_NOISE * _NOISE_STEP**rung


def _by_client(charges: Iterable[Charge]) -> dict[int, list[Charge]]:
    groups: dict[int, list[Charge]] = {}
    for charge in charges:
        groups.setdefault(charge.client, []).append(charge)
    return groups


def summary(path: Path, delta: float) -> str:
    """A site's ledger, in words."""
    accountant = Accountant(path)
    spent, plain = accountant.spent(delta, ever=True), len(accountant.ledger().unprotected)
    text = f"epsilon {spent:.3g} at delta {delta:g}" if spent else "no epsilon"
    return text + f", and {counted(plain, 'run')} without differential privacy" * bool(plain)
