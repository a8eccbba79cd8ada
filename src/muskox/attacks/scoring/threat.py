"""The threat model: what an attacker may do to an image."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from muskox.attacks.gradient import losses, norms
from muskox.attacks.gradient.loop import Network, ascend

SPARSE = ("patch", "l0")
_REGIONS: dict[str, type[norms.Region]] = {
    "linf": norms.LinfBall,
    "l2": norms.L2Ball,
    "patch": norms.Patch,
    "l0": norms.Pixels,
}


@dataclass(frozen=True)
class Threat:
    eps: float
    norm: str = "linf"

    @property
    def is_sparse(self) -> bool:
        """Whether a few pixels may take any value: a rectangle of them, or any `eps` of them."""
        return self.norm in SPARSE

    def around(self, x: Tensor) -> norms.Region:
        return _REGIONS[self.norm](x, self.eps)

    def multiples(self, factors: Iterable[float]) -> list[float]:
        """Those multiples of eps that this norm can have."""
        sizes = [self.eps * factor for factor in factors]
        if self.norm == "l0":
            return [size for size in sizes if not size % 1]
        return [size for size in sizes if size <= 1 or self.norm == "l2"]


def pgd(
    model: Network,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int,
    stride: float,
    loss: losses.Loss = losses.cross_entropy,
    random_start: bool = True,
    stop_early: bool = True,
) -> Tensor:
    """The gradient loop, as scoring calls it. `stride` is the step, as a share of eps."""
    region = threat.around(x)
    start = region.random_start() if random_start else x
    step = x.new_tensor(norms.SPARSE_TRAVEL / steps if threat.is_sparse else stride * threat.eps)
    return ascend(model, start, y, loss, region, step, steps, stop_early=stop_early)
