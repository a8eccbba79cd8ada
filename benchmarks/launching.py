"""Running a contender in processes of its own, and reading its clock."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.work import Tensors, Work
from muskox import cpu

_ROOT = Path(__file__).parent.parent
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    processes: int = 1
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_muskox(self) -> bool:
        return self.module == "product"


def plain_loop() -> Contender:
    return Contender("plain PyTorch", "plain_loop")


def tuned_loop(*, compiled: bool) -> Contender:
    name = "tuned PyTorch" + ", compiled" * compiled
    return Contender(name, "tuned_loop", settings={"compiled": compiled})


def pfl_research(processes: int) -> Contender:
    return Contender(f"pfl, {processes} process{'es' * (processes > 1)}", "pfl_research", processes)


def product(precision: str) -> Contender:
    return Contender(
        "muskox" if precision == "auto" else f"muskox {precision}",
        "product",
        settings={"precision": precision},
    )


@dataclass(frozen=True)
class Measurement:
    warm_up_seconds: float
    round_seconds: list[float]
    cpu_seconds: float  # of those rounds
    rss_bytes: int  # the peaks of all its processes, added up
    gpu_bytes: int | None


def measure(contender: Contender, work: Work, warm_up: Work | None = None) -> Measurement:
    """The first round is the warm-up, unless a shorter work is given to run before it."""
    started = time.monotonic()
    with _finished(contender, work, warm_up, keep_weights=False) as files:
        processes = [json.loads(file.read_text()) for file in files]
    clocks = [reading["clock"] for reading in processes[0]]
    return Measurement(
        warm_up_seconds=clocks[0] - started,
        round_seconds=[end - start for start, end in pairwise(clocks)],
        cpu_seconds=sum(each[-1]["cpu_seconds"] - each[0]["cpu_seconds"] for each in processes),
        rss_bytes=sum(each[-1]["rss_bytes"] for each in processes),
        gpu_bytes=processes[0][-1]["gpu_bytes"],
    )


def final_weights(contender: Contender, work: Work) -> Tensors:
    with _finished(contender, work, None, keep_weights=True) as files:
        return load_file(files[0].with_suffix(".safetensors"))


@contextmanager
def _finished(
    contender: Contender, work: Work, warm_up: Work | None, *, keep_weights: bool
) -> Iterator[list[Path]]:
    """Gives the result file of each process."""

    def described(each: Work) -> dict[str, Any]:
        return asdict(replace(each, settings=each.settings | contender.settings))

    order = {
        "module": contender.module,
        "work": described(work),
        "warm_up": warm_up and described(warm_up),
        "keep_weights": keep_weights,
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        order_file, log_file = folder / "order.json", folder / "log.txt"
        order_file.write_text(json.dumps(order))
        log = stack.enter_context(log_file.open("w"))
        environment = _environment(contender, work)
        if contender.processes > 1:
            environment |= stack.enter_context(_meeting_point(contender.processes))
        files, processes = [folder / f"{rank}.json" for rank in range(contender.processes)], []
        for rank, file in enumerate(files):
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", order_file, file],
                cwd=_ROOT,
                env=environment | {"PFL_WORKER_RANK": str(rank)},
                stdout=log,
                stderr=log,
                process_group=0,  # pfl starts a helper, which must end with it
            )
            stack.callback(_end, process)
            processes.append(process)
        # One that fails would leave the others waiting for it.
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
        if any(codes):
            raise RuntimeError(f"{contender.name} failed:\n{log_file.read_text()}")
        yield files


def _environment(contender: Contender, work: Work) -> dict[str, str]:
    environment = os.environ | {"PFL_PYTORCH_DEVICE": work.device}
    if not contender.is_muskox:  # which finds its own cores
        environment["OMP_NUM_THREADS"] = str(max(1, cpu.cores() // contender.processes))
    if work.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""  # or pfl would join its processes with NCCL
    return environment


@contextmanager
def _meeting_point(processes: int) -> Iterator[dict[str, str]]:
    """Hosts the store where pfl's processes meet. Their own would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield {
        "PFL_WORKER_ADDRESSES": ",".join([f"{_LOOPBACK}:{store.port}"] * processes),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(store.port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
