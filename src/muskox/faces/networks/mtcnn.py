"""MTCNN's three networks (Zhang et al., 2016), with the weights in facenet-pytorch's wheel."""

import hashlib
import io
import pickletools
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from muskox import extras
from muskox.errors import MuskoxError
from muskox.faces.networks.onnx_builder import INPUT, OnnxBuilder
from muskox.serving.predictor import Floats, open_session

# Each file's hash, and the window of the pooling after each of its first convolutions.
_STAGES = {
    "pnet.pt": ("a2a71925e0b9996a42f63e47efc1ca19043e69558b5c523b978d611dfae49c8f", (2, 0, 0)),
    "rnet.pt": ("bbb937de72efc9ef83b186c49f5f558467a1d7e3453a8ece0d71a886633f6a86", (3, 3, 0)),
    "onet.pt": ("165bfbe42940416ccfb977545cf0e976d5bf321f67083ae2aaaa5c764280118d", (3, 3, 2, 0)),
}


@cache
def stages(threads: int) -> list[Any]:
    """Each takes pixels from 0 to 255. It gives scores, box shifts and, the last, landmarks."""
    return [
        open_session(_network(_tensors(_checked(name, digest)), pools), threads)
        for name, (digest, pools) in _STAGES.items()
    ]


def folder() -> Path:
    spec = find_spec("facenet_pytorch")  # importing it would import PyTorch
    assert spec is not None
    return Path(spec.origin or "").parent / "data"


def _checked(name: str, digest: str) -> bytes:
    content = (folder() / name).read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise MuskoxError(
            f"facenet-pytorch's {name} is not the file of its version 2.5.3, so it was not "
            f"read. Uninstall facenet-pytorch, then run: {extras.install_line('faces')}"
        )
    return content


def _tensors(content: bytes) -> dict[str, Floats]:
    """Of PyTorch's oldest format: five pickles, which are only listed here, then the numbers."""
    file = io.BytesIO(content)
    *_, described, stored = (
        [v for op, v, _ in pickletools.genops(file) if op.name.startswith(("BININT", "BINUNI"))]
        for _ in range(5)
    )
    storages = {}
    for key in stored:
        storages[key] = np.frombuffer(file.read(4 * int.from_bytes(file.read(8), "little")), "<f4")
    entries: dict[str, list[Any]] = {}
    for value in described:
        if isinstance(value, str) and value.endswith((".weight", ".bias")):
            entry = entries[value] = []
        elif value == "_metadata":
            break
        elif isinstance(value, int) or value in storages:
            entry.append(value)
    found = {}
    for name, (key, _, _, *layout) in entries.items():  # between are the size and an offset of 0
        shape, strides = np.reshape(layout, (2, -1))
        found[name] = np.lib.stride_tricks.as_strided(storages[key], shape, 4 * strides)
    return found


def _network(weights: dict[str, Floats], pools: tuple[int, ...]) -> bytes:
    graph = OnnxBuilder("batch", 3, "height", "width")

    def layer(name: str, x: str) -> str:
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        if weight.ndim == 4:
            return graph.add("Conv", x, weight, bias)
        return graph.add("Gemm", x, weight, bias, transB=1)

    x = graph.add("Div", graph.add("Sub", INPUT, np.array([127.5])), np.array([128.0]))
    for depth, pool in enumerate(pools, 1):
        slopes = weights[f"prelu{depth}.weight"][:, None, None]
        x = graph.add("PRelu", layer(f"conv{depth}", x), slopes)
        if pool:
            x = graph.add("MaxPool", x, kernel_shape=[pool] * 2, strides=[2, 2], ceil_mode=1)
    if f"dense{(depth := len(pools) + 1)}.weight" in weights:
        x = graph.add("Flatten", graph.add("Transpose", x, perm=[0, 3, 2, 1]))
        x = graph.add("PRelu", layer(f"dense{depth}", x), weights[f"prelu{depth}.weight"])
    heads = sorted({name.partition(".")[0] for name in weights if "_" in name})
    logits, *others = (layer(name, x) for name in heads)
    return graph.serialised(graph.add("Softmax", logits, axis=1), *others)
