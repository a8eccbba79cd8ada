"""Dividing a pool into test images, validation images and the clients' shards."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from muskox import rng
from muskox.config.settings import DataSettings
from muskox.data import duplicates, partitions
from muskox.data.images import Indices, Part, Pool
from muskox.data.partitions import group_by_value
from muskox.errors import MuskoxError, counted, some
from muskox.events import note, warn


@dataclass(frozen=True)
class Division:
    """Rows of the pool. Held-out rows are shuffled, so that the first few are a fair sample."""

    shards: list[Indices]
    validation: Indices
    test: Indices


def divide(pool: Pool, data: DataSettings, clients: int, seed: int) -> Division:
    if data.labelled:
        _check_classes(pool, np.flatnonzero(pool.parts == Part.TRAIN))
    whole = hold_out(pool, data, seed)
    train = np.concatenate(whole.shards)
    if data.labelled and not len(whole.test):
        groups = ", or check data.group" * (pool.groups is not None)
        raise MuskoxError(
            f"{len(pool.labels):,} images in {len(pool.classes):,} classes are too few to hold any "
            f"out for testing. Add images, or raise data.test{groups}."
        )
    if clients > len(train):
        raise MuskoxError(
            f"There are {clients:,} clients but only {len(train):,} training images (of "
            f"{len(pool.labels):,} in all). Lower clients, or add images."
        )
    if pool.sites is not None:
        return whole
    return replace(
        whole, shards=partitions.partition(pool, train, data, clients, _generator(seed, "clients"))
    )


def hold_out(pool: Pool, data: DataSettings, seed: int) -> Division:
    """A shard for each site, or one for a pool that has no sites.

    A site's share does not depend on the other sites, so it finds the same on its own machine.
    The exception is a group that is at several.
    """
    train, validation, test = _given_parts(pool)
    if len(validation) and not len(test):
        note("The data has a validation part but no test part, so that part is the test set.")
    sampler = _StratifiedSampler(pool, train, data.group_duplicates and data.labelled)
    if pool.sites is None:
        return _hold_out(sampler, train, validation, test, data, seed)
    sites = pool.sites

    def of_site(rows: Indices, site: int) -> Indices:
        return rows[np.isin(sites[rows], (site, -1))]  # a folder beside the sites is everyone's

    parts = []
    for rows in (train[positions] for positions in group_by_value(sampler.homes[train])):
        site = sampler.homes[rows[0]]
        held = of_site(validation, site), of_site(test, site)
        parts.append(_hold_out(sampler, rows, *held, data, seed))
    kept = np.sort(np.concatenate([part.shards[0] for part in parts]))
    shards = [kept[positions] for positions in group_by_value(sites[kept])]
    if len(shards) < len(pool.site_names):
        name = pool.site_names[min(set(range(len(pool.site_names))) - set(sites[kept].tolist()))]
        raise MuskoxError(
            f"The site '{name}' is left with no training image. Add some, or remove it."
        )
    # A site whose groups are all at an earlier site too has no part of its own above.
    given = test[~np.isin(sites[test], (-1, *np.unique(sampler.homes[train])))]
    return Division(
        shards,
        shuffled(np.unique(np.concatenate([part.validation for part in parts]))),
        shuffled(np.unique(np.concatenate([given, *(part.test for part in parts)]))),
    )


def _given_parts(pool: Pool) -> tuple[Indices, Indices, Indices]:
    """A group that the data has in two parts stays in the later one."""
    parts = pool.parts
    if pool.groups is not None:
        grouped = np.flatnonzero((pool.groups >= 0) & (parts != Part.UNUSED))
        latest = np.zeros(pool.groups.max() + 1, np.int64)
        np.maximum.at(latest, pool.groups[grouped], parts[grouped])
        if len(shared := grouped[parts[grouped] < latest[pool.groups[grouped]]]):
            parts = parts.copy()
            parts[shared] = Part.UNUSED
            text = f"{counted(len(shared), 'image')} whose group is in the test or validation part"
            remedy = "If the parts number their groups apart, set data.group=none."
            if not (parts == Part.TRAIN).any():
                raise MuskoxError(f"Training has only {text}. {remedy}")
            warn(f"Left out {text} too. {remedy}")
    train, validation, test = (
        np.flatnonzero(parts == part) for part in (Part.TRAIN, Part.VALIDATION, Part.TEST)
    )
    return train, validation, test


def _generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng(rng.derive(seed, "split", purpose))


def _hold_out(
    sampler: "_StratifiedSampler",
    train: Indices,
    validation: Indices,
    test: Indices,
    data: DataSettings,
    seed: int,
) -> Division:
    generator = partial(_generator, seed)
    if not data.labelled:  # without labels nothing can be scored
        return Division([sampler.pick(train, 1 - data.share, generator("share"))[1]], test, test)
    if not len(test):
        validation, test = test, validation
    if not len(test):
        test, train = sampler.pick(train, data.test, generator("test"))
    unused, train = sampler.pick(train, 1 - data.share, generator("share"))
    if data.validation and not len(validation):
        wanted = data.validation * len(train)
        if wanted < len(unused):
            validation, _ = sampler.pick(unused, wanted / len(unused), generator("validation"))
        else:
            validation, train = sampler.pick(train, data.validation, generator("validation"))
    return Division([train], shuffled(validation), shuffled(test))


def shuffled(rows: Indices) -> Indices:
    """The same order for every seed, so that runs are attacked on the same images."""
    return np.random.default_rng(0).permutation(rows)


def _check_classes(pool: Pool, train: Indices) -> None:
    if not len(train):
        raise MuskoxError(
            "The data has no training part. Add a train folder, or x_train and y_train."
        )
    trained = set(np.unique(pool.labels[train]).tolist())
    if len(trained) < 2:
        raise MuskoxError(
            f"The training images have one class, '{pool.classes[min(trained)]}'. A classifier "
            "needs two or more: give each class a folder or a label of its own."
        )
    if lacking := [name for label, name in enumerate(pool.classes) if label not in trained]:
        warn(
            f"No training image has the class {some(lacking)}, so its test images will count as "
            "wrong. Check that its name is spelt the same everywhere."
        )


class _StratifiedSampler:
    """Takes a share of each class at each site, and keeps groups and near duplicates together."""

    def __init__(self, pool: Pool, train: Indices, group_duplicates: bool) -> None:
        sites = np.zeros_like(pool.labels) if pool.sites is None else pool.sites
        self._strata = pool.labels + len(pool.classes) * sites
        self._groups = np.arange(len(pool.labels))
        if group_duplicates and pool.may_repeat:
            for rows in (train[positions] for positions in group_by_value(self._strata[train])):
                self._groups[rows] = rows[duplicates.find_groups(pool.select(rows))]
        if pool.groups is not None:
            self._join(train, pool.groups, sites)
        self.homes = self._strata // len(pool.classes)  # the site that decides each image's side

    def _join(self, train: Indices, given: Indices, sites: Indices) -> None:
        """A group counts at its first site, as its rarest class there, so that that is spread."""
        rows, count = train[given[train] >= 0], len(given)
        sizes = np.bincount(self._strata[train])
        order = rows[
            np.lexsort((self._strata[rows], sizes[self._strata[rows]], sites[rows], given[rows]))
        ]
        _, firsts, group = np.unique(given[order], return_index=True, return_inverse=True)
        self._strata[order] = self._strata[order[firsts]][group]
        # Numbered by their first images, as they would be at a site on its own. They replace the
        # near duplicates: scans of different patients look alike, and would chain into one group.
        first_rows = np.full(len(firsts), count)
        np.minimum.at(first_rows, group, order)
        self._groups[order] = count + first_rows[group]

    def pick(
        self, rows: Indices, share: float, generator: np.random.Generator
    ) -> tuple[Indices, Indices]:
        """The picked rows and the rest. The last group of a class is never picked."""
        picked = np.zeros(len(rows), bool)
        owed = 0.0  # rounding is carried from class to class, so that the total comes out right
        for members in group_by_value(self._strata[rows]):
            _, group, sizes = np.unique(
                self._groups[rows[members]], return_inverse=True, return_counts=True
            )
            order = generator.permutation(len(sizes))
            totals = np.concatenate([[0], np.cumsum(sizes[order])[:-1]])
            owed += share * len(members)
            count = int(np.abs(totals - owed).argmin())
            picked[members] = np.isin(group, order[:count])
            owed = float(np.clip(owed - totals[count], -1, 1))
        return rows[picked], rows[~picked]
