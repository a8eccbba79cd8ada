"""Finding and reading a file of weights, as its makers publish it."""

import re
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from muskox.config.values import ON_THE_HUB
from muskox.errors import MuskoxError, some
from muskox.models import downloads
from muskox.state import Tensors

_USUAL_NAMES = ("open_clip_model.safetensors", downloads.WEIGHTS)
_CHECKPOINTS = (".ckpt", ".pt", ".pth", ".tar", ".bin")
# What DataParallel, torch.compile and the robustness library each put in front of a name.
_WRAPPERS = re.compile(r"^(?:module\.model\.|module\.|_orig_mod\.)+")
_BESIDE_THE_MODEL = ("module.attacker.", "module.normalizer.")
_REMEDY = "or download the file yourself and give its path"


def find(start: str) -> Path:
    """`start` is a file, a folder with one, or hf://OWNER/NAME with or without /FILE."""
    if start.startswith(ON_THE_HUB):
        return _download(start.removeprefix(ON_THE_HUB))
    if not (path := Path(start)).is_dir():
        return path
    usual = [path / name for name in _USUAL_NAMES if (path / name).is_file()][:1]
    others = [each for each in path.iterdir() if each.suffix in (".safetensors", *_CHECKPOINTS)]
    if len(found := usual or others) != 1:
        held = f"Name one of its files: {some(sorted(each.name for each in found))}"
        raise MuskoxError(f"{path} is not a run folder. {held if found else 'It has no weights'}.")
    return found[0]


def _download(place: str) -> Path:
    if not (parts := re.fullmatch(r"([\w.-]+/[\w.-]+)(?:/(.+))?", place)):
        raise MuskoxError(f"model.start: write a place on the hub as {ON_THE_HUB}OWNER/NAME/FILE.")
    *others, last = [parts[2]] if parts[2] else _USUAL_NAMES
    for name in others:
        with suppress(MuskoxError):
            return Path(downloads.download(place, parts[1], name, _REMEDY))
    return Path(downloads.download(place, parts[1], last, _REMEDY))


def read(path: str | Path) -> Tensors:
    """A PyTorch checkpoint is read only if it holds nothing but tensors and plain values."""
    try:
        if Path(path).suffix in _CHECKPOINTS:
            found = torch.load(path, map_location="cpu", weights_only=True)
            found = found.get("state_dict", found.get("model", found))
        else:
            found = safetensors.torch.load_file(path)
        return {
            _WRAPPERS.sub("", name): value.detach()
            for name, value in found.items()
            if not name.startswith(_BESIDE_THE_MODEL)
        }
    except Exception as error:  # the two readers raise all kinds on a file that is not theirs
        raise MuskoxError(
            f"{path} is not a safetensors file, or a PyTorch checkpoint of tensors alone. muskox "
            "runs no code from a file. If you trust it, convert it with "
            "safetensors.torch.save_file."
        ) from error
