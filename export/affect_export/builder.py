"""Writes an ONNX graph node by node, with its weights in a file beside it."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

MICROSOFT = "com.microsoft"


class GraphBuilder:
    def __init__(self, path: Path, real: type[np.floating[Any]]) -> None:
        """Constants in fp32 are stored as `real`."""
        self._real = np.dtype(real)
        self.real = helper.np_dtype_to_tensor_dtype(self._real)
        self._path = path
        self._weights = path.with_name(path.name + ".data")
        self._numbers = itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, *shape: int | str, kind: int = TensorProto.INT32) -> str:
        self._inputs[name] = helper.make_tensor_value_info(name, kind, shape)
        return name

    def output(self, name: str, value: str, *shape: int | str, kind: int = TensorProto.FLOAT) -> str:
        """Rename `value`, which no node may have read yet, and make it an output."""
        outputs = next(node.output for node in reversed(self._nodes) if value in node.output)
        outputs[list(outputs).index(value)] = name
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value: Any) -> str:
        array = value.detach().contiguous().numpy() if isinstance(value, Tensor) else np.asarray(value)
        array = array.astype(self._real, copy=False) if array.dtype == np.float32 else array
        name = f"constant_{next(self._numbers)}"
        if array.nbytes < 2**16:
            tensor = numpy_helper.from_array(array, name)
        else:
            with self._weights.open("ab") as file:
                file.write(bytes(-file.tell() % 4096))  # page-aligned, so that it can be mapped
                place = {"location": self._weights.name, "offset": file.tell(), "length": file.write(array.data)}
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = TensorProto(name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
        self._constants.append(tensor)
        return name

    def node(self, op: str, *inputs: Any, also: tuple[str, ...] = (), **attributes: Any) -> str:
        """Add a node and return its first output; `also` names the others. An input that is no name is a constant."""
        name = f"{op}_{next(self._numbers)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self._nodes.append(helper.make_node(op, names, [name, *also], name, **attributes))
        return name

    def save(self) -> None:
        inputs = list(self._inputs.values())
        graph = helper.make_graph(self._nodes, self._path.parent.name, inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        onnx.save(
            helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="affectserve"), self._path
        )
