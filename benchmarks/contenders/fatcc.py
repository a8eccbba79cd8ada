"""FatCC's step in ordinary PyTorch, shared by the plain loop and pfl."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.work import Work


class FatCC:
    """The loss, with the prototypes and the sums that lead to the next ones."""

    def __init__(self, work: Work, features: int) -> None:
        self._work = work
        self._prototypes = torch.zeros(work.classes, features, device=work.device)
        self._known = torch.zeros(work.classes, dtype=torch.bool, device=work.device)
        self._sums = torch.zeros_like(self._prototypes)
        self._counts = torch.zeros(work.classes, device=work.device)

    def loss(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        work = self._work
        attacked = self._attack(network.eval(), x, y)
        features, logits = network.train()(attacked)
        members = functional.one_hot(y, work.classes).float()
        self._sums += members.T @ features.detach()
        self._counts += members.sum(0)
        weights = work.alpha * (1 - members.mean(0)) ** work.beta
        cosines = functional.normalize(features) @ functional.normalize(self._prototypes).T
        scores = (cosines / work.temperature).masked_fill(~self._known, -1e9)
        contrast = functional.cross_entropy(scores, y, reduction="none") * self._known[y]
        return functional.cross_entropy(weights * logits, y) + contrast.mean()

    def end_client(self) -> tuple[Tensor, Tensor]:
        """The client's class means, and a 1 for each class that it holds."""
        means, present = self._sums / self._counts.clamp(min=1)[:, None], self._counts.sign()
        self._sums.zero_()
        self._counts.zero_()
        return means, present

    def end_round(self, summed_means: Tensor, holders: Tensor) -> None:
        held = holders > 0
        means = summed_means / holders.clamp(min=1)[:, None]
        self._prototypes = torch.where(held[:, None], means, self._prototypes)
        self._known = self._known | held

    def _attack(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        work = self._work
        low, high = (x - work.eps).clamp_(min=0), (x + work.eps).clamp_(max=1)
        if work.random_start:
            x = (x + torch.empty_like(x).uniform_(-work.eps, work.eps)).clamp_(0, 1)
        for _ in range(work.steps):
            x = x.detach().requires_grad_()
            _, logits = network(x)
            (gradient,) = torch.autograd.grad(functional.cross_entropy(logits, y), x)
            x = x.detach().add(gradient.sign(), alpha=work.step).clamp_(low, high)
        return x
