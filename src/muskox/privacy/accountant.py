"""The privacy budget: how much noise each round needs, and what has been spent. Rényi DP."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import filelock
import numpy as np
from numpy.typing import NDArray

from muskox import files
from muskox.core import ClientResult, Task
from muskox.errors import MuskoxError, counted
from muskox.store.ledger import Charge, Ledger
from muskox.training.job import Job

_ORDERS = (1.25, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, *range(5, 25), 28, 32, 40, 48, 64, 96, 128, 256)
_LEAST_NOISE, _MOST_NOISE = 0.3, 1000.0
_NOISE_STEP = 1.002  # noise is taken from a ladder, so that like rounds get the very same
_MOST_GROWTH = 4  # over a run's first noise. An update with more would spoil the others

Training = Callable[[Sequence[Task]], Iterator[ClientResult]]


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
        by_client: dict[int, list[Charge]] = {}
        for charge in self.ledger().charges:
            if ever or charge.run == self.run:
                by_client.setdefault(charge.client, []).append(charge)
        return max((epsilon(each, delta) for each in by_client.values()), default=0.0)

    def check(self, job: Job) -> None:
        """Before a site agrees to a run that has spent nothing yet."""
        if job.settings.privacy.adds_noise:
            ledger = self.ledger()
            if all(charge.run != self.run for charge in ledger.charges):
                self._planned(ledger.charges, job, Task(1, 0, 0.0, 0.0, 0))

    def planned(self, job: Job, tasks: Sequence[Task]) -> list[Charge]:
        by_client: dict[int, list[Charge]] = {}
        for charge in self.ledger().charges:
            by_client.setdefault(charge.client, []).append(charge)
        return [self._planned(by_client.get(_holder(job, t), []), job, t) for t in tasks]

    def paid_for(self, job: Job, tasks: Sequence[Task], train: Training) -> Iterator[ClientResult]:
        """Trains with the noise that the budget asks for, and pays after the last result.

        So a round that is killed while it trains costs nothing. Exhaust it before anything leaves.
        """
        charges = self.planned(job, tasks)
        noised = [replace(t, noise=c.noise) for t, c in zip(tasks, charges, strict=True)]
        yield from train(noised)
        with self._lock():
            ledger = self.ledger()
            self._check_limit(ledger.charges, charges)  # another run may have paid meanwhile
            self._save(ledger.adding(charges))

    def note_unprotected(self) -> None:
        with self._lock():
            if self.run not in (ledger := self.ledger()).unprotected:
                self._save(ledger.changed(unprotected=[*ledger.unprotected, self.run]))

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def _save(self, ledger: Ledger) -> None:
        ledger.write(self.path)
        files.sync_folder(self.path.parent)

    def _planned(self, earlier: list[Charge], job: Job, task: Task) -> Charge:
        """The least noise under which this round and all that follow it fit the run's budget.

        So a round that is done twice makes the later ones a little noisier.
        """
        from muskox.privacy.dp_sgd import sampling_rate

        privacy, steps = job.settings.privacy, job.steps(task)
        own, left = [c for c in earlier if c.run == self.run], job.settings.rounds - task.round + 1
        rest = Charge(
            run=self.run,
            client=_holder(job, task),
            rate=sampling_rate(job, task),
            noise=_MOST_NOISE,
            steps=steps * max(1, left),
        )

        def fits(rung: int) -> bool:
            planned = rest.changed(noise=_noise(rung))
            return epsilon([*own, planned], privacy.delta) <= float(privacy.epsilon)

        most = min(_MOST_NOISE, own[0].noise * _MOST_GROWTH) if own else _MOST_NOISE
        rungs = range(int(np.log(most / _LEAST_NOISE) / np.log(_NOISE_STEP)))
        if (rung := bisect_left(rungs, True, key=fits)) == len(rungs):
            ending = f" To end this one here, set rounds={task.round - 1}." * (task.round > 1)
            raise OverBudgetError(
                f"This run has spent epsilon {epsilon(own, privacy.delta):.3g} of its "
                f"{privacy.epsilon:g}, which leaves too little for {counted(left, 'more round')}. "
                f"Plan the rounds at the start of a run.{ending}"
            )
        rest = rest.changed(noise=_noise(rung))
        self._check_limit(earlier, [rest])
        return rest.changed(steps=steps)

    def _check_limit(self, earlier: list[Charge], new: list[Charge]) -> None:
        if self.limit and (total := epsilon([*earlier, *new], self.limit[1])) > self.limit[0]:
            raise OverBudgetError(
                f"This site has spent epsilon {epsilon(earlier, self.limit[1]):.3g}. This run "
                f"would take it to {total:.3g}, and its policy allows {self.limit[0]:g}."
            )


def _noise(rung: int) -> float:
    return _LEAST_NOISE * _NOISE_STEP**rung


def _holder(job: Job, task: Task) -> int:
    """A site's number changes from run to run."""
    return task.client if len(job.shards) > 1 else 0


def summary(path: Path, delta: float) -> str:
    """A site's ledger, in words."""
    accounts = Accountant(path)
    spent, plain = accounts.spent(delta, ever=True), len(accounts.ledger().unprotected)
    text = f"epsilon {spent:.3g} at delta {delta:g}" if spent else "no epsilon"
    return text + f", and {counted(plain, 'run')} without differential privacy" * bool(plain)
