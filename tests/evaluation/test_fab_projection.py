import torch
from hypothesis import given
from hypothesis import strategies as st
from pyautoattack.fab_projections import projection_linf

from muskox import rng
from muskox.attacks.scoring.fab_projection import project


@given(st.integers(2, 900), st.sampled_from([1e-3, 0.1, 1, 30]), st.floats(0, 1))
def test_it_gives_the_librarys_moves(pixels, distance, flat):
    with rng.fork(pixels):
        points = (torch.rand(8, pixels) * 1.4 - 0.2).clamp(0, 1)
        normals = torch.randn(8, pixels) * (torch.rand(8, pixels) >= flat)
        offsets = (normals * points).sum(1) + distance * pixels**0.5 * torch.randn(8)
    theirs = projection_linf(points.double(), normals.double(), offsets.double()).nan_to_num()
    torch.testing.assert_close(
        project(points, normals, offsets).double(), theirs, atol=2e-4, rtol=0
    )
