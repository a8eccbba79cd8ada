"""White-box attacks on the aligned crop, by a member who dodges or a stranger who impersonates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pyautoattack.autopgd_base import APGDAttack
from torch import Tensor
from torch.nn import functional

from muskox import load_model, rng
from muskox.attacks.occlusion import Occlusion
from muskox.data.decoders import image_files
from muskox.faces import embeddings, hardening
from muskox.faces.matching.templates import Templates
from muskox.faces.models import model_files
from muskox.faces.models.face_model import FaceModel
from muskox.plugins import Budget

PATCH = 0.3
_FIRST_STEPS = 5  # enough against most faces of an undefended model, which then need no more
_BATCH = 25


def _apgd(eps: float, steps: int, gains, x: Tensor) -> Tensor:
    """AutoAttack's APGD, on two logits whose difference is what the attacker gains."""

    def logits(images: Tensor) -> Tensor:
        return functional.pad(gains(images)[:, None], (1, 0))

    attack = APGDAttack(logits, n_iter=steps, eps=eps, device=x.device)
    attack.init_hyperparam(x)
    with rng.fork(0):
        return attack.attack_single_run(x, torch.zeros(len(x), dtype=torch.long))[0].detach()


def _patch(steps: int, gains, x: Tensor) -> Tensor:
    sizes = {"eps": torch.zeros(()), "step": torch.tensor(1.25 / steps), "ramp": torch.ones(())}
    budget = Budget(**sizes, steps=steps, norm="linf", noise=x, loss=torch.sum)
    return Occlusion(PATCH).perturb(gains, x, x, budget)


_ATTACKS = {"2/255": partial(_apgd, 2 / 255), "4/255": partial(_apgd, 4 / 255), "a patch": _patch}


def differentiable(typed: Path, model: FaceModel) -> Callable[[Tensor], Tensor]:
    if model_files.is_run(typed):
        loaded = load_model(typed).requires_grad_(False)
        loaded.tune()
        return loaded.features
    return hardening.to_pytorch(model_files.read(typed), model)[1].original


@dataclass(frozen=True)
class Effort:
    faces: int
    steps: int


class Attacker:
    def __init__(
        self, typed: Path, model: FaceModel, templates: Templates, limits: list[float], steps: int
    ) -> None:
        self._model, self._features = model, differentiable(typed, model)
        self._templates = templates
        self._limits, self._steps = limits, steps

    def attempts(
        self, crops: list, owners: np.ndarray, homes: list[np.ndarray], faces: int
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each attack's distances, as `Street.attempts` gives them. Every attempt has a home."""
        channels, *size = self._model.input_shape
        generator = np.random.default_rng(0)
        rows = generator.permutation(np.flatnonzero([crop is not None for crop in crops]))[:faces]
        pixels = np.stack([image_files.fit(crops[row], channels, tuple(size)) for row in rows])
        for role, dodges in (("dodging", True), ("impersonating", False)):
            fitting = ([h for h in homes if (owner in h) == dodges] for owner in owners[rows])
            home = np.stack([choices[generator.integers(len(choices))] for choices in fitting])
            target = owners[rows] if dodges else None
            clean = self._distances(pixels, home, target)
            if dodges:
                yield "the faces that dodge, unattacked", clean
            for name, make in _ATTACKS.items():
                yield f"{role}, {name}", self._worst(make, pixels, home, target, clean)

    def _worst(self, make, pixels, home, target, clean) -> np.ndarray:
        """The attacker keeps their best try. `target` is the member's own template, if dodging."""
        dodges, best = target is not None, clean.copy()
        for steps in sorted({min(_FIRST_STEPS, self._steps), self._steps}):
            todo = np.flatnonzero(best < max(self._limits) if dodges else best >= min(self._limits))
            for start in range(0, len(todo), _BATCH):
                rows = todo[start : start + _BATCH]
                aims = target[rows, None] if dodges else home[rows]
                attacked = self._attack(partial(make, steps), pixels[rows], aims, dodges)
                found = self._distances(attacked, home[rows], target[rows] if dodges else None)
                best[rows] = (np.maximum if dodges else np.minimum)(best[rows], found)
        return best

    def _attack(self, attack, pixels: np.ndarray, aims: np.ndarray, dodges: bool) -> np.ndarray:
        templates = torch.from_numpy(embeddings.unit(self._templates.sums)[aims])

        def gains(x: Tensor) -> Tensor:
            plain, mirrored = self._features(torch.cat([x, x.flip(-1)])).chunk(2)
            cosines = (templates * functional.normalize(plain + mirrored)[:, None]).sum(2)
            return cosines.amax(1) * (-1 if dodges else 1)

        return attack(gains, torch.from_numpy(pixels) / 255).mul(255).round().byte().numpy()

    def _distances(self, pixels: np.ndarray, home: np.ndarray, target) -> np.ndarray:
        """Judged by the door's own code, on 8-bit pictures."""
        crops = [Image.fromarray(image.transpose(1, 2, 0).squeeze()) for image in pixels]
        distances = self._templates.distances(embeddings.embed(self._model, crops))
        at_home = np.take_along_axis(distances, home, axis=1)
        if target is None:
            return at_home.min(axis=1)
        named = home[np.arange(len(home)), at_home.argmin(axis=1)]
        return np.where(named == target, at_home.min(axis=1), np.inf)
