"""Plain PyTorch, one client at a time. The fast paths are tested against this one."""

from collections.abc import Iterator, Sequence

from muskox.state import Backend, ClientResult, State, Task, advance
from muskox.training.client.trainer import Trainer
from muskox.training.job import Job


def backend(job: Job) -> Backend:
    trainer = Trainer(job, tuned=False)

    def run(state: State, tasks: Sequence[Task]) -> Iterator[ClientResult]:
        for task in tasks:
            steps = trainer.run(state, task)
            while (result := advance(steps)) is None:
                pass
            yield result

    return run
