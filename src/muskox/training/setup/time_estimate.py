"""How long a run will take, from the time of a few of its steps."""

import time
from itertools import islice

from muskox import machine
from muskox.errors import counted
from muskox.evaluation.runs import scorer
from muskox.methods import schedules
from muskox.state import State
from muskox.training import learning_curves
from muskox.training.client.trainer import Trainer
from muskox.training.job import Job
from muskox.training.setup.run_data import RunData

_TIMED_STEPS = 2
# In passes through the model. The quick suite gives a survivor 1,000 steps of two passes, and
# about a third of the images survive.
_QUICK_SUITE = 700
_FLOAT32_COST = 1.5  # against bfloat16, which scoring does not use


def describe(job: Job, state: State, run_data: RunData) -> str:
    settings, rounds = job.settings, job.settings.rounds - state.round
    tasks = schedules.plan(settings, state.round + 1)
    task = max(tasks, key=lambda each: len(job.shard(each)) * job.step_cost(each))
    with machine.threads(settings.threads):
        steps = Trainer(job, tuned=settings.backend != "eager").run(state, task)
        next(steps)  # the first is slow
        started = time.perf_counter()
        timed = sum(1 for _ in islice(steps, _TIMED_STEPS))
        step = (time.perf_counter() - started) / max(1, timed)
    every = [job.steps_on(len(shard), task.round) for shard in job.shards]
    in_a_round = len(tasks) * sum(every) / len(every)
    seconds = rounds * step * max(in_a_round / settings.workers, job.steps(task) * (len(tasks) > 1))

    one_pass = (
        step / min(settings.training.batch_size, len(job.shard(task))) / (2 * job.step_cost(task))
    )
    one_pass *= (_FLOAT32_COST if settings.precision == "bfloat16" else 1) / settings.workers
    if run_data.watched and settings.evaluation.every:
        seconds += (
            rounds
            / settings.evaluation.every
            * learning_curves.count_passes(run_data.watched)
            * one_pass
        )
    is_quick = settings.evaluation.suite == "quick" and not settings.evaluation.attacks
    if is_quick:
        samples = scorer.count_samples(
            settings, len(run_data.scored(settings.evaluation.on).images)
        )
        seconds += samples * _QUICK_SUITE * one_pass
    scoring = "scoring included" if is_quick else "before scoring"
    return f"It should take about {counted(max(1, round(seconds / 60)), 'minute')}, {scoring}."
