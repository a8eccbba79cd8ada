"""`server.compress`, upwards: about a byte for each weight, in a form that still adds up.

A client cuts each block of its change to a limit that the last round's lengths give, turns it by a
random rotation that all share, and rounds it (Bonawitz et al., 2019). The mean is then no longer
than the limit, and its rotated values are near Gaussian, so that they fit a narrow field.

No single value is clamped. Under a tiny limit, the sum would then show each client's signs.

Muon moves as far in a gradient's weak directions as in its strong ones, so the strong ones must not
set the scale. They travel apart, along a basis that the last round's mean gives, as in PowerSGD.
"""

import hashlib
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from muskox import rng
from muskox.state import BOUND, State, Tensors, list_learnt
from muskox.training.codecs import clip
from muskox.training.codecs.change import Change, Scales
from muskox.training.job import Job

BLOCKS, PACKED, STRONG = "blocks", "packed", "strong"  # among `Change.sums`
_BASES = "bases"  # in `State.pooled`, as the blocks' usual lengths are
_SIDE = 64
_BLOCK = _SIDE**2
_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / 8
_HEADROOM = 1.5  # the limit, over a block's usual length
_DEVIATIONS = 3  # that a field holds, if every client is at the limit and all send the same
_FADING = 0.8  # of a block's usual length, which a round with a shorter one keeps
_RANK = 4
_AT_ONCE = 16  # blocks, which then stay in the cache


def _count_fields(clients: int) -> int:
    """In a 64-bit word. More clients add more rounding, so from nine on they get wider ones."""
    return 64 // min(16, max(8, 5 + (clients - 1).bit_length()))


def _count_blocks(job: Job) -> list[int]:
    return [-(-shape.numel() // _BLOCK) for shape in job.compressed.values()]


def _choose_rank(job: Job) -> int:
    return _RANK * (job.settings.training.optimizer == "muon")


def count_bytes(job: Job) -> int:
    strong = _choose_rank(job) * sum(rows for rows, _ in job.compressed.values())
    words = _BLOCK * sum(_count_blocks(job)) // _count_fields(job.settings.clients)
    return 8 * words + (4 if job.is_clipped else 8) * strong


def make_pooled(job: Job) -> Tensors:
    """In the shapes of what it keeps in `State.pooled`."""
    columns = sum(columns for _, columns in job.compressed.values())
    blocks, bases = torch.zeros(sum(_count_blocks(job))), torch.zeros(columns, _choose_rank(job))
    return {BLOCKS: blocks, _BASES: bases} if job.compresses_changes else {}


class Compress:
    def __init__(self, job: Job, state: State, scales: Scales, is_masked: bool) -> None:
        self._job, self._round, self._scales = job, state.round, scales
        self._is_masked, self._unit = is_masked, clip.find_unit(job, state)
        self._fields = _count_fields(scales.clients)
        self._bits = 64 // self._fields
        self._levels = _SIDE * 2 ** (self._bits - 1) / _DEVIATIONS  # a limit's length, rounded
        seed = hashlib.shake_128(f"{job.settings.seed} {state.round}".encode())
        self._signs = torch.tensor([*seed.digest(_BLOCK)]) % 2 * 2.0 - 1
        pooled = {k: state.pooled.get(k, v).cpu() for k, v in make_pooled(job).items()}
        self._is_first, self._usual = BLOCKS not in state.pooled, pooled[BLOCKS]
        self._bases = pooled[_BASES].split([columns for _, columns in job.compressed.values()])
        if BOUND in state.pooled:  # a client may overstate its lengths
            self._usual = self._usual / max(1, self._usual.norm() / state.pooled[BOUND][0].cpu())
        self._limits = _HEADROOM * self._unit * self._usual.clamp(min=1e-7)

    def encode(self, change: Change) -> Change:
        blocks, strong = torch.zeros(len(self._usual), _BLOCK), []
        for (name, part), basis in zip(self._split(blocks).items(), self._bases, strict=True):
            start = change.start[name].cpu()
            torch.sub(change.end[name].cpu(), start, out=part.view(start.shape))
            strong.append(part @ basis)
            part.addmm_(strong[-1], basis.T, alpha=-1)
        lengths, share = blocks.norm(dim=1), change.share / self._scales.shares
        sums = change.sums | {BLOCKS: lengths * share / self._unit}
        if self._is_first:  # it only measures
            return replace(change, sums=sums)
        factors = share * self._levels / lengths.maximum(self._limits)
        if lengths.any():  # a coordinator encodes zeros, for their shapes
            _rotate(blocks.mul_(factors[:, None]).mul_(self._signs))
        # Values of under a step would all round to zero. A coordinator must not know the dither.
        is_faint = (factors * lengths < _SIDE) & (lengths > 0)
        seed = rng.derive(self._job.settings.seed, "dither", self._round, change.client)
        dither = np.random.default_rng(None if self._is_masked else seed)
        shape = int(is_faint.sum()), _BLOCK
        blocks[is_faint] += torch.from_numpy(dither.random(shape, np.float32)) - 0.5
        values = blocks.round_().view(-1)
        words = torch.zeros(-(-len(values) // self._fields), dtype=torch.long)
        for place, field in enumerate(values.split(len(words))):
            words[: len(field)].add_(field.long(), alpha=1 << place * self._bits)
        end = {k: v for k, v in change.end.items() if k not in self._job.compressed}
        sums |= {PACKED: words, STRONG: torch.cat(strong) * share}
        return replace(change, end=end, sums=sums)

    def decode(self, total: Change) -> Change:
        arrived = total.share / self._scales.shares
        usual = total.sums[BLOCKS].clamp(min=0) / min(1, arrived)
        if self._is_first:
            return replace(total, pooled=self._start_from(total, usual))
        blocks, words = torch.empty(len(usual), _BLOCK), total.sums[PACKED].clone()
        half = 2 ** (self._bits - 1)
        for field in blocks.view(-1).split(len(words)):
            words += half
            field.copy_((words & 2 * half - 1)[: len(field)]).sub_(half)
            words >>= self._bits
        steps = self._limits / self._levels / arrived
        moves = self._split(_rotate(blocks).mul_(self._signs).mul_(steps[:, None]))
        strongs = (total.sums[STRONG] / arrived).split([*map(len, moves.values())])
        end, bases = dict(total.end), []
        for (name, moved), strong, basis in zip(moves.items(), strongs, self._bases, strict=True):
            start = total.start[name]
            bases.append(torch.linalg.qr(moved.addmm_(strong, basis.T).T @ strong).Q)
            end[name] = moved.view(start.shape).to(start.device, torch.float64).add_(start)
        rounding = float(steps.norm()) * _SIDE * total.clients**0.5 / 2
        usual = (_FADING * self._usual).clamp(usual, _HEADROOM * usual)
        pooled = {BLOCKS: usual, _BASES: torch.cat(bases)}
        return replace(total, end=end, pooled=pooled, rounding=rounding)

    def _start_from(self, total: Change, usual: Tensor) -> Tensors:
        """A block that has not moved yet, as under a head of zeros, gets its share of the whole."""
        learnt = list_learnt(total.start)
        moves = [(total.end[k] - total.start[k]).nan_to_num().norm() for k in learnt]
        share = float(torch.stack(moves).norm()) / self._unit / len(usual) ** 0.5
        bases = [torch.eye(*basis.shape) for basis in self._bases]
        return {BLOCKS: usual.where(usual > 0, share), _BASES: torch.cat(bases)}

    def _split(self, blocks: Tensor) -> Tensors:
        """A matrix for each tensor. Each begins a block, since their sizes differ widely."""
        shapes, parts = self._job.compressed.items(), blocks.split(_count_blocks(self._job))
        return {
            name: part.view(-1)[: shape.numel()].view(shape)
            for (name, shape), part in zip(shapes, parts, strict=True)
        }


def _rotate(blocks: Tensor) -> Tensor:
    """In place, by the Hadamard matrix of a block's size, which is its own inverse."""
    for squares in blocks.view(-1, _SIDE, _SIDE).split(_AT_ONCE):
        torch.matmul(_HADAMARD, squares @ _HADAMARD, out=squares)
    return blocks
