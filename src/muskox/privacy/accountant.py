"""The privacy budget: how much noise each round needs, and what has been spent. Rényi DP."""

import warnings
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import filelock
import numpy as np
from numpy.typing import NDArray

from muskox import files
from muskox.errors import MuskoxError, counted
from muskox.store.privacy_ledger import Charge, Ledger

_ORDERS = (1.25, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, *range(5, 25), 28, 32, 40, 48, 64, 96, 128, 256)
_LEAST_NOISE, _MOST_NOISE = 0.3, 1000.0
_NOISE_STEP = 1.002  # noise is taken from a ladder, so that like rounds get the very same
_MOST_GROWTH = 4  # over a run's first noise. An update with more would spoil the others


class OverBudgetError(MuskoxError):
    pass


@lru_cache(maxsize=4096)
def _divergence(rate: float, noise: float) -> NDArray[np.float64]:
    """Of one step, at each order."""
    from opacus.accountants.analysis import rdp

    return np.asarray(rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS))


def epsilon(charges: Iterable[Charge], delta: float) -> float:
    if not (each := [c.steps * _divergence(c.rate, c.noise) for c in charges]):
        return 0.0
    from opacus.accountants.analysis import rdp

    with warnings.catch_warnings(action="ignore"):  # of an order at the end of the list
        found = rdp.get_privacy_spent(orders=_ORDERS, rdp=np.sum(each, 0), delta=delta)[0]
    return max(0.0, float(found))


@dataclass(frozen=True, kw_only=True)
class PrivateRound:
    """One client's round of DP-SGD, and the budget of its run."""

    client: int
    rate: float  # at which each image is sampled
    steps: int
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
        charges = [c for c in self.ledger().charges if ever or c.run == self.run]
        return max((epsilon(each, delta) for each in _by_client(charges).values()), default=0.0)

    def has_spent(self) -> bool:
        return any(charge.run == self.run for charge in self.ledger().charges)

    def plan(self, rounds: Sequence[PrivateRound]) -> list[Charge]:
        """What each will cost, with the noise that it needs. Nothing is paid yet."""
        earlier = _by_client(self.ledger().charges)
        return [self._find_noise(earlier.get(each.client, []), each) for each in rounds]

    def pay(self, charges: list[Charge]) -> None:
        with self._lock():
            ledger = self.ledger()
            self._check_limit(ledger.charges, charges)  # another run may have paid meanwhile
            self._save(ledger.add(charges))

    def note_unprotected(self) -> None:
        with self._lock():
            if self.run not in (ledger := self.ledger()).unprotected:
                self._save(ledger.changed(unprotected=[*ledger.unprotected, self.run]))

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def _save(self, ledger: Ledger) -> None:
        ledger.write(self.path)
        files.sync_folder(self.path.parent)

    def _find_noise(self, earlier: list[Charge], due: PrivateRound) -> Charge:
        """The least noise under which this round and all that follow it fit the run's budget.

        So a round that is done twice makes the later ones a little noisier.
        """
        own, left = [c for c in earlier if c.run == self.run], due.rounds - due.round + 1
        steps = due.steps * max(1, left)
        rest = Charge(run=self.run, client=due.client, rate=due.rate, noise=0, steps=steps)

        def fits(rung: int) -> bool:
            planned = rest.changed(noise=_noise(rung))
            return epsilon([*own, planned], due.delta) <= due.epsilon

        most = min(_MOST_NOISE, own[0].noise * _MOST_GROWTH) if own else _MOST_NOISE
        rungs = range(int(np.log(most / _LEAST_NOISE) / np.log(_NOISE_STEP)))
        if (rung := bisect_left(rungs, True, key=fits)) == len(rungs):
            ending = f" To end this one here, set rounds={due.round - 1}." * (due.round > 1)
            raise OverBudgetError(
                f"This run has spent epsilon {epsilon(own, due.delta):.3g} of its "
                f"{due.epsilon:g}, which leaves too little for {counted(left, 'more round')}. "
                f"Plan the rounds at the start of a run.{ending}"
            )
        rest = rest.changed(noise=_noise(rung))
        self._check_limit(earlier, [rest])
        return rest.changed(steps=due.steps)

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
