"""How many cores this process may use. It needs no PyTorch."""

import os


def cores() -> int:
    """The cores left to this process by `taskset`, a container's CPU limit and OMP_NUM_THREADS."""
    from loky import cpu_count  # 25 ms, which a command that counts no cores is spared

    allowed: int = cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(allowed, int(limit) or allowed) if limit.isdecimal() else allowed
