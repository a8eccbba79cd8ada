from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from muskox import MuskoxError
from muskox.config import keys
from muskox.data import partitions, splits
from muskox.data.pool import Pool

DRAWS = ["hash", "exact"]


def pool(images, classes=10, side=4, **more):
    pixels = np.random.default_rng(0).integers(0, 256, (images, 1, side, side), "B")
    fields = {
        "pixels": pixels,
        "labels": np.arange(images) % classes,
        "parts": np.zeros(images, int),
    }
    return Pool(classes=[str(k) for k in range(classes)], **fields | more)


@given(
    st.integers(1, 100),
    st.integers(0, 300),
    st.sampled_from([1e-4, 0.01, 0.1, 5]),
    st.integers(0, 99),
)
@example(100, 5900, 0.01, 0)
@example(100, 5900, 0.1, 0)
@example(10, 40, 0.1, 0)
def test_dirichlet_shards_are_disjoint_complete_and_never_empty(
    clients, spare, concentration, seed
):
    labels = np.arange(clients + spare) % 10
    shards = partitions.dirichlet(labels, clients, concentration, np.random.default_rng(seed))
    assert len(shards) == clients
    assert all(len(shard) for shard in shards)
    assert sorted(np.concatenate(shards)) == list(range(len(labels)))


def test_a_lower_concentration_is_more_skewed():
    labels = np.arange(5000) % 10

    def largest_share(concentration):
        shards = partitions.dirichlet(labels, 5, concentration, np.random.default_rng(0))
        return np.mean(np.max([np.bincount(labels[s], minlength=10) for s in shards], 0)) / 500

    assert largest_share(0.01) > 0.9
    assert 0.35 < largest_share(0.5) < 0.75
    assert largest_share(1000) < 0.23


def divide(images, clients=2, **settings):
    given = keys.build({"data.draw": "hash", "data.split": "iid"} | keys.flatten(settings))
    return splits.divide(images, given, clients)


def name_sides(images, **settings):
    found = divide(images, **settings)
    parts = {"train": np.concatenate(found.shards), "val": found.validation, "test": found.test}
    names = images.files or images.hashes.tolist()
    return {names[row]: part for part, rows in parts.items() for row in rows}


def keep(images, rows):
    files = images.files and [images.files[row] for row in rows]
    arrays = {k: getattr(images, k) for k in ("pixels", "labels", "parts", "sites", "groups")}
    return replace(images, files=files, **{k: v[rows] for k, v in arrays.items() if v is not None})


@given(st.integers(60, 400), st.floats(0.2, 1), st.floats(0, 0.3), st.sampled_from(DRAWS))
def test_no_image_is_in_two_places(images, share, validation, draw):
    data = {"share": share, "validation": validation, "draw": draw}
    division = divide(pool(images, 3), data=data)
    rows = np.concatenate([*division.shards, division.validation, division.test])
    assert len(set(rows)) == len(rows)
    assert abs(len(division.test) - 0.2 * images) <= (1 if draw == "exact" else 1.6 * images**0.5)


@given(
    seed=st.integers(0, 99),
    kind=st.sampled_from(["files", "arrays", "groups"]),
    share=st.sampled_from([0.3, 1]),
)
@settings(max_examples=15)
def test_adding_or_removing_images_moves_no_other(seed, kind, share):
    more = {} if kind == "arrays" else {"files": [f"{row % 2}/{row}.png" for row in range(600)]}
    if kind == "groups":
        more |= {"groups": np.arange(600) % 450, "group_names": [*map(str, range(450))]}
    images, asked = pool(600, 2, side=24, **more), {"seed": seed, "data": {"share": share}}
    fewer = keep(images, np.flatnonzero(np.random.default_rng(seed).random(600) < 0.9))
    before, after = name_sides(fewer, **asked), name_sides(images, **asked)
    assert before.items() < after.items()
    assert set(before.values()) == {"train", "val", "test"}
    assert before != name_sides(fewer, **asked | {"seed": seed + 1})


@given(seed=st.integers(0, 99), gone=st.integers(0, 23))
def test_under_privacy_even_a_rare_class_or_a_copy_moves_no_other(seed, gone):
    images = pool(24, 6, side=24, files=[f"{row}.png" for row in range(24)])
    images.pixels[12:] = images.pixels[:12] // 2
    asked = {"seed": seed, "privacy": {"epsilon": 8}, "data": {"test": 0.5}, "clients": 1}
    fewer = keep(images, np.delete(np.arange(24), gone))
    assert name_sides(fewer, **asked).items() < name_sides(images, **asked).items()


@pytest.mark.parametrize("split", ["iid", "dirichlet", "quantity"])
def test_under_privacy_an_image_moves_no_other_to_another_client(split):
    images = pool(600, 3, files=[f"{row}.png" for row in range(600)])
    before, after = (
        divide(each, 3, privacy={"epsilon": 8}, data={"split": split, "dirichlet": 2}).shards
        for each in (images, keep(images, np.arange(20, 600)))
    )
    assert [{*shard[shard >= 20]} for shard in before] == [{*(shard + 20)} for shard in after]


@given(seed=st.integers(0, 99), ill=st.integers(1, 3))
def test_a_rare_class_reaches_every_part_and_a_site_alone_finds_the_same(seed, ill):
    rows = np.arange(12 * 20 * 2)
    clinics = pool(
        len(rows),
        2,
        labels=(rows // 2 % 20 < ill).astype(int),
        sites=rows // 40,
        site_names=[f"site{n}" for n in range(12)],
        groups=rows // 2,
        group_names=[*map(str, range(240))],
        files=[f"site{row // 40}/{row}.png" for row in rows],
    )
    sides = name_sides(clinics, seed=seed)
    assert {sides[clinics.files[row]] for row in rows[clinics.labels == 1]} == {*sides.values()}
    assert len({*sides.values()}) == 3
    if ill == 3:
        alone = replace(keep(clinics, rows[80:120]), sites=None, site_names=[])
        assert name_sides(alone, seed=seed).items() <= sides.items()


@pytest.mark.parametrize("draw", DRAWS)
def test_validation_comes_from_unused_images_so_the_share_is_whole(draw):
    division = divide(pool(10_000), 5, data={"share": 0.1, "draw": draw})
    counts = np.bincount(np.concatenate(division.shards) % 10)
    assert [*counts, len(division.validation)] == pytest.approx(
        [80] * 11, abs=30 * (draw == "hash")
    )


def test_more_clients_than_images_is_refused_with_both_numbers():
    with pytest.raises(MuskoxError, match="100 clients but only 40 training images"):
        divide(pool(50), 100, data={"validation": 0, "draw": "exact"})


@pytest.mark.parametrize("draw", DRAWS)
def test_near_duplicates_stay_on_one_side(draw):
    images = pool(120, 2, side=24, files=[f"{row}.png" for row in range(120)])
    images.pixels[60:] = images.pixels[:60] * 0.7 + 25

    def parted(grouped):
        test = divide(images, data={"test": 0.3, "group_duplicates": grouped, "draw": draw}).test
        assert len(test) > 20
        return int((np.bincount(test % 60) == 1).sum())

    assert parted(True) == 0
    assert parted(False) > 10
