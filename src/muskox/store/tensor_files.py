"""Tensors in a safetensors file, with a typed header and a checksum. Arrays need no PyTorch."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import safetensors

from muskox import files
from muskox.documents import Document
from muskox.errors import MuskoxError, first_line
from muskox.state import Tensors

D = TypeVar("D", bound=Document)
_CHECKSUM = "crc32"


class DamagedError(MuskoxError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"Cannot read {path}: {cause}. Restore it from a copy.")
        self.fault = f"Cannot read {path}: {cause}."


def storable(tensors: Tensors) -> Tensors:
    plain, addresses = {}, set()
    for name, value in tensors.items():
        plain[name] = value.detach().cpu().contiguous()
        if (address := plain[name].untyped_storage().data_ptr()) in addresses:
            plain[name] = plain[name].clone()  # safetensors takes no two that share memory
        addresses.add(address)
    return plain


def encode(tensors: Tensors, header: Document) -> bytes:
    from safetensors.torch import save

    plain, content = storable(tensors), header.versioned()
    # One entry, since safetensors writes several in any order.
    return save(plain, {"muskox": json.dumps(content | {_CHECKSUM: _checksum(plain, content)})})


def write(path: Path, tensors: Tensors, header: Document, *, private: bool = False) -> None:
    files.write(path, encode(tensors, header), private=private)


def read(path: Path, kind: type[D], form: Literal["pt", "np"] = "pt") -> tuple[dict[str, Any], D]:
    content, tensors = _load(path, form)
    if form == "pt":  # which maps the file, so that Windows could not replace it
        tensors = {name: each.clone() for name, each in tensors.items()}
    stated = content.pop(_CHECKSUM, None)
    if stated is not None and stated != _checksum(tensors, content):
        raise DamagedError(path, "its checksum does not match, so it is damaged")
    return tensors, kind.parse(content, path)


def read_header(path: Path, kind: type[D]) -> D:
    """The checksum covers the tensors too, so it is not checked."""
    return kind.parse(_load(path, None)[0], path)


def _load(path: Path, form: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header's content, and the tensors if a `form` is given for them."""
    try:
        with safetensors.safe_open(path, form or "np") as file:
            content = dict(json.loads((file.metadata() or {})["muskox"]))
            return content, {name: file.get_tensor(name) for name in (file.keys() if form else ())}
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedError(path, first_line(error)) from error


def _checksum(tensors: Mapping[str, Any], header: object) -> str:
    total = zlib.crc32(json.dumps(header).encode())
    for name, value in sorted(tensors.items()):
        kind, flat = str(value.dtype).removeprefix("torch."), value.reshape(-1)
        total = zlib.crc32(f"{name} torch.{kind} {list(value.shape)}".encode(), total)
        if not isinstance(flat, np.ndarray):
            import torch

            flat = flat.view(torch.uint8).numpy()  # NumPy has no bfloat16
        total = zlib.crc32(flat.data, total)
    return f"{total:08x}"


def hash_weights(weights: Tensors) -> str:
    from safetensors.torch import save

    return hashlib.sha256(save(storable(weights))).hexdigest()[:12]
