"""Writing an ONNX graph one operation at a time."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from muskox.models.onnx.runtime import INPUT

_OPSET, _IR = 18, 8


class OnnxBuilder:
    def __init__(self, *shape: int | str) -> None:
        self._input = helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, shape)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def add(self, operation: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """An input is an earlier result, or an array of weights. It gives its result's name."""
        result = f"{operation}{len(self._nodes)}"
        names = [
            each if isinstance(each, str) else self._weight(f"{result}_{position}", each)
            for position, each in enumerate(inputs)
        ]
        self._nodes.append(helper.make_node(operation, names, [result], **attributes))
        return result

    def _weight(self, name: str, values: NDArray[Any]) -> str:
        kind = np.float32 if values.dtype.kind == "f" else np.int64
        self._weights.append(numpy_helper.from_array(np.ascontiguousarray(values, kind), name))
        return name

    def serialise(self, *outputs: str) -> bytes:
        results = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in outputs]
        graph = helper.make_graph(self._nodes, "graph", [self._input], results, self._weights)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR)
        content: bytes = model.SerializeToString()
        return content
