"""Tensors in a safetensors file, with a typed header and a checksum."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch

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
    plain, content = storable(tensors), header.versioned()
    # One entry, since safetensors writes several in any order.
    metadata = {"muskox": json.dumps(content | {_CHECKSUM: _checksum(plain, content)})}
    return safetensors.torch.save(plain, metadata)


def write(path: Path, tensors: Tensors, header: Document, *, private: bool = False) -> None:
    files.write(path, encode(tensors, header), private=private)


def read(path: Path, kind: type[D]) -> tuple[Tensors, D]:
    with _open(path) as (file, content):
        # Copies, since a mapped file cannot be replaced on Windows.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    stated = content.pop(_CHECKSUM, None)
    if stated is not None and stated != _checksum(tensors, content):
        raise DamagedError(path, "its checksum does not match, so it is damaged")
    return tensors, kind.parse(content, path)


def read_header(path: Path, kind: type[D]) -> D:
    """The checksum covers the tensors too, so it is not checked."""
    with _open(path) as (_, content):
        return kind.parse(content, path)


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file, dict(json.loads((file.metadata() or {})["muskox"]))
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedError(path, first_line(error)) from error


def _checksum(tensors: Tensors, header: object) -> str:
    total = zlib.crc32(json.dumps(header).encode())
    for name, value in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {value.dtype} {list(value.shape)}".encode(), total)
        total = zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def hash_weights(weights: Tensors) -> str:
    plain = {name: value.contiguous().clone() for name, value in weights.items()}
    return hashlib.sha256(safetensors.torch.save(plain)).hexdigest()[:12]
