"""A linear classifier, whose exact worst case is known."""

import torch
from torch import nn

from muskox import rng


def problem(classes=10, count=60, side=6, seed=0):
    """The model, images far enough from 0 and 1 that only eps binds, and their labels."""
    with rng.fork(seed), torch.no_grad():
        model = nn.Sequential(nn.Flatten(), nn.Linear(side * side, classes)).eval()
        x = 0.3 + 0.4 * torch.rand(count, 1, side, side)
        model[1].weight.normal_()
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
        y = model(x).argmax(1)
    y[::10] = (y[::10] + 1) % classes
    return model, x, y


@torch.no_grad()
def survivors(model, x, y, eps, norm="linf"):
    """An attack can lower a margin by eps times the dual norm of the weights' difference."""
    weight, logits = model[1].weight, model(x)
    reach = (weight[y][:, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
    return (logits.gather(1, y[:, None]) - logits - eps * reach >= 0).all(1)


def truth(model, x, y, eps, norm="linf"):
    return int(survivors(model, x, y, eps, norm).sum()) / len(x)


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))
