"""Clients side by side on a GPU, each replaying its whole step, attack included, as a CUDA graph.

A small model leaves a GPU waiting for kernel launches. A graph launches the step at once, and a
stream for each client lets those steps overlap.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from muskox import machine
from muskox.errors import first_line
from muskox.events import note
from muskox.state import Backend, ClientResult, State, Steps, Task, Tensors, advance
from muskox.training.client.batches import Batch
from muskox.training.client.gradients import PlainGradient
from muskox.training.client.trainer import Trainer
from muskox.training.job import Job

# Each size of last batch needs a graph of its own. Past this many, a new size runs eagerly.
MOST_GRAPHS = 32
_TOLERANCE = 0.25  # of a step's length. A GPU adds in no fixed order, which flips an attack's signs

Replay = Callable[[], Tensors]


class Stream:
    """Every CUDA call that this backend makes, for one stream and its memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._main = torch.cuda.current_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield

    def wait_for_main(self) -> None:
        self._stream.wait_stream(self._main)

    def hand_to_main(self, tensors: Sequence[Tensor]) -> None:
        self._main.wait_stream(self._stream)
        for tensor in tensors:
            tensor.record_stream(self._main)

    def capture(self, work: Replay) -> Replay:
        """Records `work` without running it. Each replay overwrites the last one's results."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            results = work()

        def replay() -> Tensors:
            graph.replay()
            return results

        return replay


def find_obstacle(job: Job) -> str | None:
    """Why the step cannot be captured. The `meta` device refuses whatever syncs with the host."""
    if not job.capturable:  # a graph would freeze its random numbers, and whatever Python computes
        return "the model, objective or attack is your own, and does not say `capturable = True`"
    meta = torch.device("meta")
    settings = job.settings.model_copy(update={"precision": "float32"})
    x = torch.empty(2, *job.model.input_shape, device=meta)
    y = torch.empty(2, dtype=torch.long, device=meta)
    try:  # the optimiser is left out: it never syncs, and has no `meta` kernel
        dry = replace(job, settings=settings, device=meta)
        PlainGradient(dry, tuned=False).compute(Batch(x, y, x, 2))
    except (RuntimeError, TypeError, ValueError) as error:
        return first_line(error)
    return None


class CaptureSwitch:
    """Whether to go on capturing. The first failure is reported, and holds for every client."""

    is_on = True

    def turn_off(self, reason: str) -> None:
        if self.is_on:
            note(f"Training without CUDA graphs, since the step cannot be captured: {reason}.")
        self.is_on = False


class GraphedStep:
    """A step that runs eagerly the first time it meets a batch's size, and from a graph later.

    That first step is the warm-up that capturing needs. Each graph's first replay is checked.
    """

    def __init__(self, trainer: Trainer, stream: Stream, switch: CaptureSwitch) -> None:
        self.trainer, self.stream, self._switch = trainer, stream, switch
        self._warm: set[tuple[int, int]] = set()
        self._graphs: dict[tuple[int, int], tuple[list[Tensor], Replay]] = {}

    def __call__(self, x: Tensor, y: Tensor, noise: Tensor, attacked: int) -> Tensors:
        key = (len(x), attacked)
        wanted = key in self._warm and key not in self._graphs and len(self._graphs) < MOST_GRAPHS
        if wanted and self._switch.is_on:
            fixed = Batch(x.clone(), y.clone(), noise.clone(), attacked)
            try:
                work = self.stream.capture(lambda: self.trainer.step(*fixed))
            except RuntimeError as error:
                self._switch.turn_off(first_line(error))
            else:
                self._graphs[key] = [fixed.x, fixed.y, fixed.noise], work
                return self._check(work, Batch(x, y, noise, attacked))
        if not self._switch.is_on:
            # A failed capture frees its stream's cuBLAS workspace, whose address the earlier graphs
            # hold. PyTorch deals out streams from a pool, so any lane may share that stream.
            self._graphs.clear()
        if key not in self._graphs:
            self._warm.add(key)
            return self.trainer.step(x, y, noise, attacked)
        inputs, replay = self._graphs[key]
        torch._foreach_copy_(inputs, [x, y, noise])
        return replay()

    def _check(self, replay: Replay, batch: Batch) -> Tensors:
        """Takes the step both ways from the same state, and keeps the eager one."""
        state, device = self.trainer.list_state(), batch.x.device
        before = [each.clone() for each in state]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            replay()
        replayed = [each.clone() for each in state]
        torch._foreach_copy_(state, before)
        stats = self.trainer.step(*batch)
        if not _measure_distance(replayed, state) <= _TOLERANCE * _measure_distance(before, state):
            self._switch.turn_off("its replay gave another result")
        return stats


def _measure_distance(first: list[Tensor], second: list[Tensor]) -> float:
    """Single numbers are left out: they count steps, and would outweigh the rest."""
    gaps = [(a.float() - b.float()).norm() for a, b in zip(first, second, strict=True) if a.ndim]
    return float(torch.stack(gaps).norm())


@dataclass(eq=False)
class _Client:
    lane: GraphedStep  # with its own stream, trainer and graphs
    steps: Steps
    result: ClientResult | None = None


@contextmanager
def backend(job: Job) -> Iterator[Backend]:
    switch = CaptureSwitch()
    if reason := find_obstacle(job):
        switch.turn_off(reason)
    # A graph keeps the address of the generator's state, which concurrent replays would share.
    count = 1 if job.model.has_randomness else job.settings.workers
    streams = [Stream(job.device) for _ in range(count)]
    lanes = [GraphedStep(Trainer(job, tuned=True), stream, switch) for stream in streams]
    with machine.cudnn(benchmark=True):
        yield lambda state, tasks: _interleave(lanes, state, tasks)


def _interleave(
    lanes: list[GraphedStep], state: State, tasks: Sequence[Task]
) -> Iterator[ClientResult]:
    """Launches a step for each lane in turn. A client keeps its lane, and so its graphs."""
    running: deque[_Client] = deque()
    started = 0
    while running or started < len(tasks):
        while started < len(tasks) and len(running) < len(lanes):
            lane = lanes[started % len(lanes)]
            lane.stream.wait_for_main()
            running.append(_Client(lane, lane.trainer.run(state, tasks[started], lane)))
            started += 1
        for client in running:
            if client.result is None:
                with client.lane.stream.current():
                    client.result = advance(client.steps)
        while running and (result := running[0].result):
            stream = running.popleft().lane.stream
            update = result.update
            sent = (update.weights, update.stats, update.sums, update.measured)
            stream.hand_to_main([value for tensors in sent for value in tensors.values()])
            yield result
