import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from muskox import MuskoxError
from muskox.config.settings import DataSettings
from muskox.data import partitions, splits
from muskox.data.images import Pool


def pool(images, classes=10, **more):
    pixels = torch.zeros(images, 1, 1, 1, dtype=torch.uint8)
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


@given(
    st.integers(60, 400),
    st.floats(0.2, 1),
    st.floats(0, 0.3),
    st.sampled_from(["iid", "dirichlet"]),
)
def test_no_image_is_in_two_places(images, share, validation, split):
    data = DataSettings(share=share, validation=validation, split=split)
    division = splits.divide(pool(images, 3), data, 4, seed=0)
    rows = np.concatenate([*division.shards, division.validation, division.test])
    assert len(set(rows)) == len(rows)
    assert abs(len(division.test) - 0.2 * images) <= 1


def test_validation_comes_from_unused_images_so_the_share_is_whole():
    division = splits.divide(pool(10_000), DataSettings(share=0.1, split="iid"), 5, seed=0)
    assert [len(shard) for shard in division.shards] == [160] * 5
    assert np.bincount(np.concatenate(division.shards) % 10).tolist() == [80] * 10
    assert len(division.validation) == 80


def test_more_clients_than_images_is_refused_with_both_numbers():
    with pytest.raises(MuskoxError, match="100 clients but only 40 training images"):
        splits.divide(pool(50), DataSettings(validation=0), 100, seed=0)


def test_near_duplicates_stay_on_one_side():
    originals = torch.rand(60, 1, 24, 24, generator=torch.Generator().manual_seed(0))
    pixels = (torch.cat([originals, originals * 0.7 + 0.1]) * 255).byte()

    def parted(grouped):
        data = DataSettings(test=0.3, split="iid", group_duplicates=grouped)
        test = splits.divide(pool(120, 2, pixels=pixels, may_repeat=True), data, 2, seed=0).test
        assert len(test) == 36
        return int((np.bincount(test % 60) == 1).sum())

    assert parted(True) == 0
    assert parted(False) > 10


def test_a_class_of_identical_images_is_still_divided():
    pixels = torch.rand(1, 1, 24, 24).mul(255).byte().expand(40, -1, -1, -1)
    division = splits.divide(
        pool(40, 2, pixels=pixels, may_repeat=True), DataSettings(split="iid"), 2, 0
    )
    assert len(division.test) == 8
