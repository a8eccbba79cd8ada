"""How long a run will take, from the time of a few of its steps."""

import time
from collections.abc import Callable

import torch

from muskox import machine
from muskox.errors import counted
from muskox.evaluation.runs import scorer
from muskox.methods import schedules
from muskox.state import State
from muskox.training import learning_curves
from muskox.training.client.batches import shuffled_batches
from muskox.training.client.trainer import Trainer
from muskox.training.job import Job
from muskox.training.measurements import adviser
from muskox.training.setup.run_data import RunData

# In passes of one image through the model: the quick suite, and the curve of the trade.
_QUICK_SUITE, _TRADE = 280, 80
# The server sums, steps and saves on one thread. So many weights take it about a second.
_WEIGHTS_A_SECOND = 10**7


def describe(job: Job, state: State, run_data: RunData) -> str:
    settings, rounds = job.settings, job.settings.rounds - state.round
    tasks = schedules.plan(settings, settings.rounds)
    task = max(tasks, key=lambda each: len(job.shard(each)) * job.step_cost(each))
    trainer = Trainer(job, tuned=settings.backend != "eager")
    batch = next(shuffled_batches(job, task))
    next(trainer.run(state, task))  # the first is slow
    image = _time(job, lambda: trainer.step(*batch)) / len(batch.x)

    every = [_count_images(job, len(shard)) for shard in job.shards]
    in_a_round = len(tasks) * sum(every) / len(every)
    seconds = image * max(in_a_round / settings.workers, max(every) * (len(tasks) > 1))
    seconds += sum(each.numel() for each in state.weights.values()) / _WEIGHTS_A_SECOND
    seconds *= rounds
    passes = 0.0
    if run_data.watched and settings.evaluation.every:
        points = rounds / settings.evaluation.every
        passes += points * learning_curves.count_passes(run_data.watched)
    if is_quick := settings.evaluation.suite == "quick" and not settings.evaluation.attacks:
        scored = len(run_data.scored(settings.evaluation.on).images)
        of_one = _QUICK_SUITE + _TRADE * bool(job.adviser)
        passes += scorer.count_samples(settings, scored) * of_one
    seconds += passes * image / (2 * job.step_cost(task)) / settings.workers
    if job.adviser and not state.round:
        x, images = batch.x[:8], min(run_data.record.images, adviser.MOST_IMAGES)
        advised = _time(job, lambda: adviser.compute_features(job, x)) / len(x)
        seconds += advised * images / settings.workers
    scoring = "scoring included" if is_quick else "before scoring"
    return f"It should take about {counted(max(1, round(seconds / 60)), 'minute')}, {scoring}."


def _count_images(job: Job, held: int) -> float:
    """That a client trains on in a round."""
    sizes = job.batch_sizes(held)
    return job.steps_on(held, job.settings.rounds) * sum(sizes) / len(sizes)


def _time(job: Job, work: Callable[[], object]) -> float:
    with machine.threads(job.settings.threads), torch.random.fork_rng(devices=[]):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
