"""Confidence intervals."""

from functools import lru_cache


@lru_cache(maxsize=4096)
def wilson(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a share. Unlike the normal one, it holds near 0 and 1."""
    from scipy.stats import binomtest  # it is slow to load

    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)
