"""`muskox faces harden`: a face model as the start of a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from muskox import files, rng
from muskox.config import keys
from muskox.config.resolved import ResolvedModel
from muskox.config.settings import MOST_CONFIG
from muskox.config.values import UNLABELLED
from muskox.errors import MuskoxError, first_line
from muskox.faces import alignment
from muskox.faces.models import face_model, model_files
from muskox.faces.models.face_model import FaceModel
from muskox.faces.models.model_files import ModelFile
from muskox.models.classifier import Classifier
from muskox.models.networks import embedder
from muskox.models.networks.graph import Description, Operation, Weight
from muskox.store import tensor_files
from muskox.store.records import ModelCard
from muskox.store.run_folder import RunFolder

# The inputs of each operation that training may change.
_LEARNT = {
    "Conv": (1, 2),
    "Gemm": (1, 2),
    "MatMul": (1,),
    "PRelu": (1,),
    "BatchNormalization": (1, 2),
}
_SHAPE = (3, alignment.SIDE, alignment.SIDE)
_TOLERANCE = 1e-3


def start_file(typed: Path) -> Path:
    """It lies in the cache under the model's fingerprint, so the same command finds its run."""
    if model_files.is_run(typed):
        if RunFolder.existing(typed).model()[1].model.name != embedder.NAME:
            raise MuskoxError(
                f"{typed} is a classifier's run. Harden its file from `muskox export`."
            )
        return typed.expanduser().resolve()  # it still holds the original
    source = model_files.read(typed)
    model = face_model.of_source(source, 1)
    if model.input_shape[0] != 3:
        raise MuskoxError(f"{source.name} takes grey images, and only colour ones can be hardened.")
    try:
        config, network = _framed(*in_pytorch(source, model), model.layout)
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise MuskoxError(f"{source.name} cannot be hardened: {first_line(error)}.") from error
    settings = {"name": embedder.NAME, "config": config, "pretrained": False, "head": "linear"}
    plain = {"mean": [0], "std": [1], "small_stem": False, "widths": [16, 32, 120, 80]}
    plain |= {"enlarge": 1, "patch": 1, "stages": 4}
    built = keys.build(keys.flatten({"model": settings | plain})).model
    card = ModelCard(
        model=ResolvedModel.model_validate(built.model_dump()),
        input_shape=_SHAPE,
        classes=[UNLABELLED],
        rounds=0,
    )
    path = files.data_home() / "face-models" / f"{model.fingerprint[:16]}.safetensors"
    tensor_files.write(path, Classifier(network, _SHAPE, card.classes).state_dict(), card)
    return path


def in_pytorch(source: ModelFile, model: FaceModel) -> tuple[embedder.Config, embedder.Embedder]:
    """The same function of the model's own crops, checked against ONNX Runtime."""
    description, values = _described(onnx.load_from_string(source.content).graph)
    card, side = model.card, model.input_shape[1]
    x = torch.rand(2, 3, side, side, generator=rng.generator(0, "harden"))
    wanted = torch.from_numpy(model.run(x.numpy())[1])
    config = embedder.Config.model_validate(
        {
            "graph": description,
            "side": side,
            "window": (0, 0, 1),
            "is_bgr": card.colours == "BGR",
            "is_channels_last": model.is_channels_last,
            "mean": [value / 255 for value in card.mean or ()],
            "std": [value / 255 for value in card.std or ()],
            "features": wanted.shape[1],
        }
    )
    (unframed := embedder.Embedder(config)).fill(values)
    if not (unframed.tuned(x) - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
        raise ValueError("muskox's copy of it gives other embeddings than ONNX Runtime does")
    return config, unframed


def _framed(
    config: embedder.Config, unframed: embedder.Embedder, layout: alignment.CropLayout
) -> tuple[str, embedder.Embedder]:
    config = config.model_copy(update={"window": _window(layout)})
    if len(text := config.model_dump_json(exclude_defaults=True)) > MOST_CONFIG:
        raise ValueError(f"its graph takes over {MOST_CONFIG:,} characters to describe")
    (network := embedder.Embedder(config)).load_state_dict(unframed.state_dict())
    return text, network


def _window(layout: alignment.CropLayout) -> tuple[float, float, float]:
    """Where the model's crop lies in ours, so that one folder of crops serves every model."""
    step, origin = np.polyfit(np.array(layout.landmarks), alignment.LANDMARKS, 1) / alignment.SIDE
    if abs(np.angle(step, deg=True)) > 2:
        raise ValueError("its card's landmarks are tilted")
    left, top, side = (
        round(float(v), 5) for v in (origin.real, origin.imag, abs(step) * layout.side)
    )
    return left, top, side


def _described(graph: onnx.GraphProto) -> tuple[Description, list[torch.Tensor]]:
    stored: dict[str, NDArray[Any]] = {
        each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer
    }
    for node in graph.node:
        if node.op_type == "Constant":
            stored[node.output[0]] = onnx.numpy_helper.to_array(node.attribute[0].t)
    # A muskox export gives its features second.
    output = next((o.name for o in graph.output if o.name == "features"), graph.output[0].name)
    nodes = [*_leading_to(output, [node for node in graph.node if node.op_type != "Constant"])][
        ::-1
    ]
    used = {name for node in nodes for name in node.input}
    wholes = {k: v for k, v in stored.items() if k in used and v.dtype.kind != "f"}
    floats = {k: v for k, v in stored.items() if k in used and v.dtype.kind == "f"}
    image = next(each.name for each in graph.input if each.name not in stored)
    order = [image, *wholes, *floats, *(node.output[0] for node in nodes)]
    places = {name: place for place, name in enumerate(order)}
    learnt = {
        name
        for node in nodes
        for position, name in enumerate(node.input)
        if position in _LEARNT.get(node.op_type, ())
    }
    description = Description(
        constants=[value.astype(int).reshape(-1).tolist() for value in wholes.values()],
        weights=[Weight(shape=list(v.shape), learnt=k in learnt) for k, v in floats.items()],
        nodes=[
            Operation(
                operation=node.op_type,
                inputs=[places[name] if name else None for name in node.input],
                attributes={a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
            )
            for node in nodes
        ],
        output=places[output],
    )
    return description, [torch.tensor(value, dtype=torch.float32) for value in floats.values()]


def _leading_to(output: str, nodes: list[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    needed = {output}
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            yield node
