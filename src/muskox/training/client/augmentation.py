"""Random changes to a batch of training images: its place, shape and light."""

import torch
from torch import Tensor
from torch.nn import functional

from muskox.transforms import corrupt, with_channels

_KNOTS = 4  # along each side of a warped image
# The largest change of each kind in `jitter`, at a strength of 1.
_TILT, _ZOOM = 0.2, 0.15  # radians, and the log of the factor
_GAMMA, _GAIN, _TINT, _SIDE_LIGHT = 0.5, 0.4, 0.15, 0.6  # logs of factors
# The share of the images that each of these hits, at a strength of 1.
_GREY, _BLURRED, _ERASED = 0.4, 0.3, 0.5
_BRIGHTNESS, _CONTRAST = (0.5, 1.5), (0.5, 1.2)  # the least and the largest factor
_DIMMEST = 0.55, 0.65  # factors on the light and the contrast


def augment(x: Tensor, shift: int, flip: bool, generator: torch.Generator) -> Tensor:
    """Moves and mirrors each image on its own. Edge pixels fill the gap."""
    if not shift and not flip:
        return x
    images, _, height, width = x.shape

    def draw(low: int, high: int) -> Tensor:
        return torch.randint(low, high + 1, (images, 1), generator=generator, device=x.device)

    rows = (torch.arange(height, device=x.device) + draw(-shift, shift)).clamp_(0, height - 1)
    columns = (torch.arange(width, device=x.device) + draw(-shift, shift)).clamp_(0, width - 1)
    if flip:
        columns = torch.where(draw(0, 1) == 1, width - 1 - columns, columns)
    sources = (rows[:, :, None] * width + columns[:, None, :]).view(images, 1, -1)
    return x.flatten(2).gather(2, sources.expand(-1, x.shape[1], -1)).view(x.shape)


def warp(x: Tensor, pixels: float, generator: torch.Generator) -> Tensor:
    """Moves a coarse grid of knots at random, and each pixel with the knots around it."""
    if not pixels:
        return x
    images, _, height, width = x.shape
    knots = torch.rand(images, 2, _KNOTS, _KNOTS, generator=generator, device=x.device)
    moves = functional.interpolate(
        (2 * knots - 1) * pixels, (height, width), mode="bilinear", align_corners=True
    )
    columns = torch.arange(width, device=x.device) + moves[:, 0]
    rows = torch.arange(height, device=x.device)[:, None] + moves[:, 1]
    grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], -1)
    return _resample(x, grid)


def jitter(x: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    if not strength:
        return x

    def uniform(*shape: int) -> Tensor:
        return torch.rand(len(x), *shape, generator=generator, device=x.device)

    def within(limit: float, *shape: int) -> Tensor:
        return (2 * uniform(*shape) - 1) * limit * strength

    def sometimes(share: float, changed: Tensor, plain: Tensor) -> Tensor:
        return torch.where(uniform(1, 1, 1) < share * strength, changed, plain)

    _, channels, height, width = x.shape
    rows = torch.linspace(-1, 1, height, device=x.device)[:, None]
    columns = torch.linspace(-1, 1, width, device=x.device)

    x = _rotate_and_zoom(x, within(_TILT), within(_ZOOM).exp())
    light = within(_GAIN, 1, 1, 1) + within(_TINT, channels, 1, 1)
    light = light + within(_SIDE_LIGHT, 1, 1, 1) * columns
    x = (x.pow(within(_GAMMA, 1, 1, 1).exp()) * light.exp()).clamp_(0, 1)
    x = sometimes(_GREY, with_channels(x, 1), x)
    x = sometimes(_BLURRED, corrupt(x, "resolution", 0.5), x)
    top, left, tall, wide = uniform(4, 1, 1, 1).unbind(1)
    box = ((rows + 1 - 2 * top).abs() < tall / 2) & ((columns + 1 - 2 * left).abs() < wide * 0.8)
    return sometimes(_ERASED, torch.where(box, uniform(1, 1, 1), x), x)


def vary_light(x: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Colours keep their hue, which may be what tells the classes apart."""
    if not share:
        return x
    lit, blurred, *draws = torch.rand(4, len(x), 1, 1, 1, generator=generator, device=x.device)
    brightness, contrast = (
        least * (most / least) ** draw
        for (least, most), draw in zip((_BRIGHTNESS, _CONTRAST), draws, strict=True)
    )
    changed = (x.mean((2, 3), keepdim=True).lerp(x, contrast) * brightness).clamp_(0, 1)
    x = torch.where(lit < share, changed, x)
    return torch.where(blurred < share / 2, corrupt(x, "resolution", 1 / 3), x)


def dim(x: Tensor, share: float, noise: Tensor, attacked: int) -> tuple[Tensor, Tensor]:
    """The images, and each one's factor on its detail. Three values of its `noise` decide both."""
    picks = torch.arange(3, device=x.device) % x.shape[1:].numel()
    chosen, *draws = (noise.flatten(1)[:, picks].T[..., None, None, None] + 1) / 2
    chosen[attacked:] = 1  # under privacy, no image may decide another's light
    light, contrast = (
        1 - (1 - least) * draw * (chosen < share)
        for least, draw in zip(_DIMMEST, draws, strict=True)
    )
    return x.mean((2, 3), keepdim=True).lerp(x, contrast) * light, light * contrast


def _rotate_and_zoom(x: Tensor, angle: Tensor, zoom: Tensor) -> Tensor:
    aspect = x.shape[2] / x.shape[3]
    cos, sin, zero = angle.cos() * zoom, angle.sin() * zoom, torch.zeros_like(angle)
    matrix = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, list(x.shape), align_corners=False)
    return _resample(x, grid)


def _resample(x: Tensor, grid: Tensor) -> Tensor:
    """The pixels at the grid's points. Edge pixels stand for what lies outside."""
    if not x.is_mps:
        return functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
    # Older PyTorch lacks border padding there, so the points stop at the edge pixels' centres.
    reach = grid.new_tensor([1 - 1 / x.shape[3], 1 - 1 / x.shape[2]])
    return functional.grid_sample(x, grid.clamp(-reach, reach), align_corners=False)
