"""Partitioning the training images among clients: IID, Dirichlet, by shards or by quantity."""

import heapq

import numpy as np
from numpy.typing import NDArray

from muskox.config.settings import DataSettings
from muskox.data.images import Indices, Pool
from muskox.errors import MuskoxError


def partition(
    pool: Pool, train: Indices, data: DataSettings, clients: int, generator: np.random.Generator
) -> list[Indices]:
    """A group goes to one client, and counts as its first image."""
    if pool.groups is None:
        return _partition_rows(train, pool.labels, data, clients, generator)
    groups = np.where(pool.groups[train] < 0, -1 - train, pool.groups[train])
    members = {int(train[rows[0]]): train[rows] for rows in group_by_value(groups)}
    if clients > len(members):
        raise MuskoxError(
            f"There are {clients:,} clients but only {len(members):,} groups to train on. Lower "
            "clients, or check data.group."
        )
    shares = _partition_rows(np.array(list(members)), pool.labels, data, clients, generator)
    return [np.concatenate([members[first] for first in share.tolist()]) for share in shares]


def deal_by_lot(
    pool: Pool,
    train: Indices,
    draws: NDArray[np.float64],
    data: DataSettings,
    clients: int,
    generator: np.random.Generator,
) -> list[Indices]:
    """For differential privacy: each image or group goes by its own draw, and moves no other."""
    _, firsts, unit = np.unique(draws, return_index=True, return_inverse=True)
    kinds = pool.labels[train[firsts]][unit] * (data.split == "dirichlet")
    concentration = np.full(clients, 1e12 if data.split == "iid" else data.dirichlet)
    ends = generator.dirichlet(concentration, len(pool.classes)).cumsum(1)
    shards = [train[rows] for rows in group_by_value((ends[kinds, :-1] <= draws[:, None]).sum(1))]
    if len(shards) < clients or data.split == "shards":
        raise MuskoxError(
            "Under privacy.epsilon each image draws its client, which data.split=shards cannot "
            "do, and every client must get one. Lower clients, or set data.split=iid."
        )
    return shards


def _partition_rows(
    rows: Indices, labels: Indices, data: DataSettings, clients: int, generator: np.random.Generator
) -> list[Indices]:
    if data.split == "iid" or not data.labelled:
        return np.array_split(generator.permutation(rows), clients)
    if data.split == "shards":
        positions = label_shards(labels[rows], clients, data.shards, generator)
    else:
        # By quantity, all images are dealt as one class.
        kinds = labels[rows] * (data.split != "quantity")
        positions = dirichlet(kinds, clients, data.dirichlet, generator)
    return [rows[each] for each in positions]


def label_shards(
    labels: Indices, clients: int, each: int, generator: np.random.Generator
) -> list[Indices]:
    """McMahan et al.'s: sorted by label, cut into equal runs, and dealt at random."""
    if clients * each > len(labels):
        raise MuskoxError(
            f"{clients:,} clients with {each:,} shards each need more than the {len(labels):,} "
            "training images or groups that there are. Lower data.shards or clients."
        )
    mixed = generator.permutation(len(labels))
    runs = np.array_split(mixed[np.argsort(labels[mixed], kind="stable")], clients * each)
    hands = generator.permutation(len(runs)).reshape(clients, each)
    return [np.sort(np.concatenate([runs[run] for run in hand])) for hand in hands]


def assign_owners(labels: Indices, class_counts: list[list[int]]) -> Indices:
    """A client for each of some shuffled test images, so that each gets its own mix of classes."""
    counts, found = np.array(class_counts), np.full(len(labels), -1)
    for rows in group_by_value(labels):
        if len(rows) and (held := counts[:, labels[rows[0]]]).any():
            # The golden ratio spreads any first few evenly, and those are the ones attacked.
            spread = (0.5 + np.arange(len(rows)) * 0.618034) % 1
            found[rows] = np.searchsorted(held.cumsum() / held.sum(), spread, side="right")
    return found


def dirichlet(
    labels: Indices, clients: int, concentration: float, generator: np.random.Generator
) -> list[Indices]:
    """Deals each class out in Dirichlet shares. An empty client takes an image from the largest."""
    owners = np.empty(len(labels), np.int64)
    for rows in group_by_value(labels):
        shares = generator.dirichlet(np.full(clients, concentration))
        ends = np.rint(np.cumsum(shares) * len(rows))
        dealt = np.searchsorted(ends, np.arange(len(rows)), side="right")
        owners[generator.permutation(rows)] = dealt.clip(max=clients - 1)
    shards: list[list[int]] = [[] for _ in range(clients)]
    for row in generator.permutation(len(labels)).tolist():
        shards[owners[row]].append(row)
    largest = [(-len(shard), client) for client, shard in enumerate(shards) if shard]
    heapq.heapify(largest)
    for shard in shards:
        if not shard:
            size, donor = largest[0]
            shard.append(shards[donor].pop())
            heapq.heapreplace(largest, (size + 1, donor))
    return [np.array(sorted(shard), np.int64) for shard in shards]


def group_by_value(values: Indices) -> list[Indices]:
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order])) + 1)
