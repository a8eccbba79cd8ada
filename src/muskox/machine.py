"""What this process may use: cores, a GPU, bfloat16."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from muskox.errors import MuskoxError


def cores() -> int:
    """The cores left to this process by `taskset`, a container's CPU limit and OMP_NUM_THREADS."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        allowed = min(allowed, int(asked))
    return min([allowed, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_limits(membership: Path, root: Path) -> Iterator[int]:
    """The CPU quota of this process's control group and of each group above it."""
    for line in _words(membership):
        _, _, rest = line.partition(":")
        controllers, _, name = rest.partition(":")
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                quota = _words(root / level / "cpu.max")
            elif "cpu" in controllers.split(","):
                folder = root / "cpu" / level
                quota = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            else:
                break
            if len(quota) == 2 and quota[0].isdigit():
                yield math.ceil(int(quota[0]) / int(quota[1]))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def device(name: str) -> torch.device:
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= gpus or not torch.cuda.is_available():
        raise MuskoxError(
            f"device is '{name}', but PyTorch finds {gpus or 'no'} CUDA devices here. "
            "Set device to 'auto' or 'cpu'."
        )
    return torch.device("cuda", index)


def has_bfloat16(where: torch.device) -> bool:
    """Whether the hardware has it. Emulated bfloat16 is slower than float32."""
    if where.type == "cuda":
        return torch.cuda.get_device_capability(where)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def full_precision(where: torch.device) -> Iterator[None]:
    """Switches off a caller's autocast, and the TF32 that cuDNN uses by default."""
    # The older allow_tf32 flags raise once a caller has used these.
    switches: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = {switch: switch.fp32_precision for switch in switches if where.type == "cuda"}
    for switch in before:
        switch.fp32_precision = "ieee"
    try:
        with torch.autocast(where.type, enabled=False):
            yield
    finally:
        for switch, precision in before.items():
            switch.fp32_precision = precision
