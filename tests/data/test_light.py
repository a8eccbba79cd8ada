import torch

from muskox import rng
from muskox.data.photo_jitter import vary_light


def test_only_a_share_of_the_images_change_and_each_keeps_its_hue():
    x = torch.tensor([0.2, 0.4, 0.6]).view(1, 3, 1, 1).expand(2000, 3, 6, 6)
    factors = (vary_light(x, 0.3, rng.generator(0, "light")) / x).flatten(1)
    assert factors.std(1).max() < 1e-5
    assert 0.27 < ((factors[:, 0] - 1).abs() > 1e-5).float().mean() < 0.33
    assert 0.5 <= factors.min() < 0.52
    assert 1.45 < factors.max() <= 1.5
