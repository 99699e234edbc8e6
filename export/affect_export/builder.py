"""Writes ONNX graphs node by node: the pieces of a cached transformer, in fp32 or int8."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

Precision = Literal["int8", "fp32"]
MICROSOFT = "com.microsoft"
WEIGHTS = "model.onnx.data"
GELU_FLOOR = 0.17  # GELU never goes below minus this


@dataclass(frozen=True)
class Spread:
    """Mean and reach of each dimension of a LayerNorm's output before its gain, on sample text."""

    mean: Tensor
    reach: Tensor


@dataclass(frozen=True)
class Affine:
    weight: Tensor  # [inputs, outputs]
    bias: Tensor


class GraphBuilder:
    """Builds one graph. Large constants go straight to the open `weights` file."""

    def __init__(
        self, weights: BinaryIO, precision: Precision, spreads: dict[nn.Module, Spread], head_count: int, size: int
    ) -> None:
        self.precision = precision
        self._weights, self._spreads, self._head_count, self._size = weights, spreads, head_count, size
        self._numbers = itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._caches: list[onnx.ValueInfoProto] = []

    def input(self, name: str, *shape: int | str, kind: int = TensorProto.INT32) -> str:
        self._inputs[name] = helper.make_tensor_value_info(name, kind, shape)
        return name

    def constant(self, value: Any) -> str:
        array = value.detach().contiguous().numpy() if isinstance(value, Tensor) else np.asarray(value)
        name = f"constant_{next(self._numbers)}"
        if array.nbytes < 2**16:
            tensor = numpy_helper.from_array(array, name)
        else:
            offset = self._weights.seek(-self._weights.tell() % 4096, 1)  # page-aligned, so that it can be mapped
            self._weights.write(array.data)
            tensor = TensorProto(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=TensorProto.EXTERNAL,
            )
            for key, entry in {"location": WEIGHTS, "offset": offset, "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(entry))
        self._constants.append(tensor)
        return name

    def node(self, op: str, *inputs: Any, also: tuple[str, ...] = (), **attributes: Any) -> str:
        """Add a node and return its first output. An input that is not a name becomes a constant."""
        name = f"{op}_{next(self._numbers)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self._nodes.append(helper.make_node(op, names, [name, *also], name, **attributes))
        return name

    def product(self, x: str, weight: Tensor, after_gelu: bool = False) -> str:
        """`x @ weight`. In int8, each row of `x` has its own scale, so it never depends on its neighbours."""
        if self.precision == "fp32":
            return self.node("MatMul", x, weight)
        # GELU's output is nearly all positive, so it gets most of the 256 levels on that side.
        zero = 16 if after_gelu else 128
        levels = 255 - zero
        peak = self.node("ReduceMax", x if after_gelu else self.node("Abs", x), [1])
        peak = self.node("Max", peak, np.float32(GELU_FLOOR * levels / zero if after_gelu else 1e-6))
        rounded = self.node("QuantizeLinear", self.node("Div", x, peak), np.float32(1 / levels), np.uint8(zero))
        scale = weight.abs().amax(0).clamp(min=1e-12) / 127
        matrix = (weight / scale).round_().to(torch.int8)
        return self.node(
            "MatMulIntegerToFloat", rounded, matrix, peak, scale / levels, np.uint8(zero), domain=MICROSOFT
        )

    def linear(self, x: str, layer: Affine, after_gelu: bool = False) -> str:
        return self.node("Add", self.product(x, layer.weight, after_gelu), layer.bias)

    def normalise(self, x: str, norm: nn.LayerNorm, layer: Affine) -> tuple[str, Affine]:
        """`norm(x)`, and the layer that follows it, rebalanced for int8 without changing their result.

        A few of GPT-2's dimensions are far off centre or far wider than the rest, and would use up the 256 levels.
        Centring them and moving part of their width into the weights (as SmoothQuant does) costs nothing at run time.
        """
        spread = self._spreads[norm]
        weight = norm.weight[:, None] * layer.weight
        width = (spread.reach.clamp(min=1e-3) / weight.abs().amax(1).clamp(min=1e-6)).sqrt()
        bias = layer.bias + norm.bias @ layer.weight + spread.mean @ weight
        normal = self.node("LayerNormalization", x, 1 / width, -spread.mean / width, epsilon=norm.eps)
        return normal, Affine(weight.mul_(width[:, None]), bias)

    def attention(self, qkv: str) -> str:
        """Fused causal attention that appends to this block's cache in place; [tokens, 3 * size] to [tokens, size]."""
        shape = ("slots", self._head_count, "slot_length", self._size // self._head_count)
        numbers = (len(self._caches), len(self._caches) + 1)
        past = [self.input(f"past_{number}", *shape, kind=TensorProto.FLOAT) for number in numbers]
        present = tuple(f"present_{number}" for number in numbers)
        self._caches += [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in present]
        padded = self.node("Gather", qkv, self.input("pad_index", "slots", "longest"))
        lengths = self.input("last_positions", "slots"), self.input("max_length", 1)
        mixed = self.node(
            "GroupQueryAttention",
            *(padded, "", "", *past, *lengths, *[""] * 9, self.input("query_counts", "slots")),
            also=present,
            domain=MICROSOFT,
            num_heads=self._head_count,
            kv_num_heads=self._head_count,
        )
        return self.node(
            "Gather", self.node("Reshape", mixed, [-1, self._size]), self.input("pack_index", "token_count")
        )

    def feed_forward(self, x: str, norm: nn.LayerNorm, widen: Affine, narrow: Affine) -> str:
        normal, widen = self.normalise(x, norm, widen)
        inner = self.node("FastGelu", self.product(normal, widen.weight), widen.bias, domain=MICROSOFT)
        return self.linear(inner, narrow, after_gelu=True)

    def save(self, output: str, size: int, folder: Path) -> None:
        self._nodes[-1].output[0] = "output"
        assert self._nodes[-1].name == output
        outputs = [helper.make_tensor_value_info("output", TensorProto.FLOAT, ("output_count", size)), *self._caches]
        graph = helper.make_graph(self._nodes, folder.name, list(self._inputs.values()), outputs, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        onnx.save(
            helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="affectserve"),
            folder / "model.onnx",
        )
