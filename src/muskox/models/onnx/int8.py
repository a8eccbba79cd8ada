"""Storing an ONNX model's weights in int8, with a scale for each output channel."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

_FEWEST = 1024  # values. Smaller tensors save nothing


def quantise(graph: onnx.GraphProto, spared: Collection[str]) -> None:
    """In place, but for the `spared` values and all that they are computed from.

    No range of activations is kept, so no image's answer depends on another's.
    """
    exact = set(spared)
    for node in reversed(graph.node):
        exact.update(node.input if exact.intersection(node.output) else ())
    stored, added = {each.name: each for each in graph.initializer if each.name not in exact}, []
    for node in graph.node:
        name = node.input[1] if node.op_type in {"Conv", "Gemm", "MatMul"} else ""
        if (tensor := stored.pop(name, None)) is None:
            continue
        if (values := numpy_helper.to_array(tensor)).size < _FEWEST or values.ndim < 2:
            continue
        is_matrix = node.op_type == "MatMul" and values.ndim == 2
        across = (0,) if is_matrix else tuple(range(1, values.ndim))
        scales = np.abs(values).max(across, keepdims=True).clip(1e-12) / np.float32(127)
        whole, scale, cast = (f"{name}/{part}" for part in ("int8", "scale", "float"))
        tensor.CopyFrom(numpy_helper.from_array((values / scales).round().astype(np.int8), whole))
        graph.initializer.append(numpy_helper.from_array(scales[0] if is_matrix else scales, scale))
        if is_matrix:  # ONNX Runtime joins this to the product, which it then takes in int8
            added.append(helper.make_node("DequantizeLinear", [whole, scale], [name], axis=1))
        else:  # and works these out once, as it loads
            added.append(helper.make_node("Cast", [whole], [cast], to=onnx.TensorProto.FLOAT))
            added.append(helper.make_node("Mul", [cast, scale], [name]))
    for node in added[::-1]:
        graph.node.insert(0, node)
