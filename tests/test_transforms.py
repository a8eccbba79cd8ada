import pytest
import torch

from muskox import rng, transforms
from muskox.training.client import augmentation

X = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def corrupt(x, kind):
    return transforms.corrupt(x, kind, transforms.STRENGTHS[kind])


@pytest.mark.parametrize(("side", "rows"), [(224, 120), (56, 30)])
def test_the_eye_area_is_the_top_rows(side, rows):
    x = X[..., :side, :side]
    covered = corrupt(x, "eyes")
    assert not covered[..., :rows, :].any()
    assert torch.equal(covered[..., rows:, :], x[..., rows:, :])


def test_brightness_multiplies_and_clips():
    x = torch.tensor([0.2, 0.8]).view(1, 1, 1, 2)
    assert corrupt(x, "dark").flatten().tolist() == pytest.approx([0.03, 0.12])
    assert corrupt(x, "bright").flatten().tolist() == pytest.approx([0.46, 1])


def test_low_resolution_keeps_the_size_and_loses_detail():
    blurred = corrupt(X, "resolution")
    assert blurred.shape == X.shape
    assert abs(blurred.mean() - X.mean()) < 1e-3
    assert blurred.std() < X.std() / 2


def test_each_image_gets_its_own_shift_and_flip():
    x = torch.zeros(400, 2, 7, 9)
    x[:, :, 3, 2] = 1
    moved = augmentation.augment(x, 1, True, torch.Generator().manual_seed(0))
    assert torch.equal(moved[:, 0], moved[:, 1])
    places = {tuple(place) for place in moved[:, 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (2, 3, 4) for column in (1, 2, 3, 5, 6, 7)}


def test_a_warp_moves_each_pixel_within_its_limit_and_neighbours_alike():
    # Each pixel holds its own column and row, so its new value says where it came from.
    places = torch.stack(torch.meshgrid(torch.arange(30.0), torch.arange(20.0), indexing="xy"))
    x = places.expand(200, -1, -1, -1)
    moves = augmentation.warp(x, 2, torch.Generator().manual_seed(0)) - x
    assert 1.9 < moves.abs().max() <= 2.001
    assert moves.mean((0, 2, 3)).abs().max() < 0.1
    assert max(moves.diff(dim=2).abs().max(), moves.diff(dim=3).abs().max()) < 1.001
    assert not torch.allclose(moves[0], moves[1])


def test_only_attacked_images_are_dimmed():
    x, noise = torch.full((8, 3, 4, 4), 0.5), torch.zeros(8, 3, 4, 4)
    dimmed, gains = augmentation.dim(x, 1.0, noise, 3)
    assert (dimmed[:3] < 0.4).all()
    assert torch.equal(dimmed[3:], x[3:])
    assert (gains.flatten() == 1).tolist() == [False] * 3 + [True] * 5


def test_only_a_share_of_the_images_change_and_each_keeps_its_hue():
    x = torch.tensor([0.2, 0.4, 0.6]).view(1, 3, 1, 1).expand(2000, 3, 6, 6)
    factors = (augmentation.vary_light(x, 0.3, rng.generator(0, "light")) / x).flatten(1)
    assert factors.std(1).max() < 1e-5
    assert 0.27 < ((factors[:, 0] - 1).abs() > 1e-5).float().mean() < 0.33
    assert 0.5 <= factors.min() < 0.52
    assert 1.45 < factors.max() <= 1.5
