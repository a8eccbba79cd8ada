"""Running attacks in batches, and deciding which images they broke."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from muskox import files, rng
from muskox.data.images import Images
from muskox.evaluation.suites import Attack
from muskox.evaluation.target import Target
from muskox.evaluation.threat import Threat
from muskox.events import bar

_CACHE_FORMAT = 1


class Referee:
    """Believes no attack: it projects what comes back, and asks the model itself.

    With a cache folder, each finished batch is kept under a hash of all that decides it.
    """

    def __init__(
        self,
        target: Target,
        surrogate: Target | None,
        images: Images,
        seed: int,
        cache: Path | None,
    ) -> None:
        self._target, self._surrogate, self._images = target, surrogate, images
        self._seed, self._cache = seed, cache
        if cache is not None:
            data = _digest([images.hashes(), images.labels, images.gains])
            self._contexts = {False: data + self._identify(target)}
            if surrogate:
                self._contexts[True] = self._contexts[False] + self._identify(surrogate)

    def survivors(self, attack: Attack, threat: Threat, standing: Tensor) -> Tensor:
        """Attacks the images marked in `standing`, and marks those that are still right."""
        if not threat.eps or not standing.any():
            return standing
        source = self._surrogate if attack.transfer and self._surrogate else self._target
        rows, left, done = standing.nonzero()[:, 0], standing.clone(), 0
        with bar(attack.label, len(rows)) as advance:
            for batch in rows.split(min(source.batch_size, self._target.batch_size)):
                left[self._recalled(attack, threat, source, batch)] = False
                done += len(batch)
                advance(done, "images")
        return left

    def _recalled(self, attack: Attack, threat: Threat, source: Target, batch: Tensor) -> list[int]:
        if self._cache is None:
            return self._broken(attack, threat, source, batch)
        key = (
            _CACHE_FORMAT,
            self._contexts[attack.transfer],
            attack,
            threat,
            self._seed,
            batch.tolist(),
        )
        path = self._cache / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
        if not path.exists():
            files.write_json(path, self._broken(attack, threat, source, batch))
        broken: list[int] = files.read_json(path)
        return broken

    def _broken(self, attack: Attack, threat: Threat, source: Target, batch: Tensor) -> list[int]:
        x, y = self._images.batch(batch, self._target.device)
        with rng.borrowed(self._seed, x.device):
            attacked = attack(source, x.clone(), y.clone(), threat, self._seed)
            wrong = self._target(threat.project(attacked.detach(), x)).argmax(1) != y
        return batch[wrong.cpu()].tolist()

    def _identify(self, model: Target) -> str:
        """Some answers too, since two models can differ in their code alone."""
        x, _ = self._images.batch(slice(min(8, model.batch_size)), model.device)
        return _digest([*model.weights(), model(x).half()])


def _digest(tensors: list[Tensor | None]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor is not None:
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
