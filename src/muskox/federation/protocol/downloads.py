"""The model on its way to a site: whole, or as what has changed since the last round."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

from muskox.federation.protocol import messages
from muskox.state import State, Tensors
from muskox.training.codecs import steps

_FEW = 1024  # values. A pooled figure of no more is sent in each round, changed or not


class LackingError(Exception):
    """This site does not hold what the last round began with."""


class Sender:
    def __init__(self) -> None:
        self._steps, self._pooled = Tensors(), Tensors()

    def follow(self, before: State, taken: Tensors) -> None:
        """A round has `taken` these steps from that state. A void one has none."""
        if taken:
            self._steps, self._pooled = taken, before.pooled

    def pack(self, state: State) -> Callable[[bool], bytes]:
        """Its argument asks for the state whole. Hashes stand for what a site can work out."""

        @cache
        def pack_as(is_whole: bool) -> bytes:
            weights, pooled = dict(state.weights), dict(state.pooled)
            groups = {"weights": weights, "shared": state.shared, "pooled": pooled}
            if self._steps and not is_whole:
                result = _to_tensor(hash_tensors({name: weights.pop(name) for name in self._steps}))
                groups["steps"] = {"coded": steps.compress(self._steps), "result": result}
                groups["same"] = {
                    name: _to_tensor(hash_tensors({name: pooled.pop(name)}))
                    for name, then in self._pooled.items()
                    if then.numel() > _FEW and name in pooled and then.equal(pooled[name])
                }
            return messages.pack(**groups)

        return pack_as


class Receiver:
    def __init__(self, like: Tensors) -> None:
        """The steps are `like` these."""
        self._like, self._pooled = like, Tensors()
        self.stepped, self.hash = Tensors(), ""  # the last of the weights that travel as steps

    def complete(self, sent: Mapping[str, Tensors]) -> tuple[Tensors, Tensors]:
        """The weights and the pooled figures. Unsound steps raise a ValueError."""
        weights, pooled = sent["weights"], dict(sent["pooled"])
        if sent["steps"].keys() == {"coded", "result"}:
            self._take_steps(**sent["steps"])
        else:
            self._hold({name: weights[name] for name in self._like if name in weights})
        for name, stated in sent["same"].items():
            pooled[name] = self._pooled.get(name, stated)
            if not _is_hash(stated, hash_tensors({name: pooled[name]})):
                raise LackingError
        self._pooled = pooled
        return weights | self.stepped, pooled

    def _take_steps(self, coded: Tensor, result: Tensor) -> None:
        if self.stepped and not _is_hash(result, self.hash):
            taken = steps.expand(coded, self._like)
            self._hold({k: steps.apply(start, taken[k]) for k, start in self.stepped.items()})
        if not (self.stepped and _is_hash(result, self.hash)):
            raise LackingError

    def _hold(self, weights: Tensors) -> None:
        self.stepped, self.hash = weights, hash_tensors(weights)


def hash_tensors(tensors: Tensors) -> str:
    total = hashlib.sha256()
    for name, value in sorted(tensors.items()):
        total.update(repr((name, value.dtype, [*value.shape])).encode())
        total.update(value.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()


def _to_tensor(hashed: str) -> Tensor:
    return torch.tensor([*bytes.fromhex(hashed)], dtype=torch.uint8)


def _is_hash(stated: Tensor, hashed: str) -> bool:
    return stated.tolist() == [*bytes.fromhex(hashed)]
