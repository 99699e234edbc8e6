"""The layers of a transformer, in fp32, fp16 or int8.

In int8, every scale is either fixed at export or taken from the row itself, so no result depends on its batch. Shifts
and scales that suit int8 are folded into neighbouring weights; they leave the fp32 result as it was.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor, nn

from affect_export.builder import MICROSOFT, GraphBuilder
from affect_export.calibration import Spread

Precision = Literal["int8", "fp16", "fp32"]
GELU_FLOOR = 0.17  # GELU never goes below minus this
SMOOTHING = 0.8  # the share of a dimension's width that moves from the activations into the weights


@dataclass(frozen=True)
class Affine:
    weight: Tensor  # [inputs, outputs]
    bias: Tensor

    @classmethod
    def of(cls, layer: Any) -> Affine:
        """GPT-2's Conv1D stores [inputs, outputs]; Linear stores the transpose."""
        weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
        return cls(weight, torch.zeros(weight.shape[1]) if layer.bias is None else layer.bias)

    def after(self, scale: Tensor, shift: Tensor) -> Affine:
        """The layer that gives for `x` what this one gives for `x * scale + shift`."""
        return Affine(scale[:, None] * self.weight, self.bias + shift @ self.weight)


class LayerBuilder(GraphBuilder):
    def __init__(self, path: Path, precision: Precision, spreads: dict[nn.Module, Spread]) -> None:
        super().__init__(path, np.float16 if precision == "fp16" else np.float32)
        self.precision = precision
        self.spreads = spreads
        self._cache_count = 0

    def lookup(self, table: Tensor, *indices: str) -> list[str]:
        """Rows of an embedding table, which int8 graphs keep in fp16."""
        stored = self.constant(table.to(torch.float16 if self.precision == "int8" else torch.float32))
        return [self.node("Cast", self.node("Gather", stored, index), to=self.real) for index in indices]

    def states_in(self, name: str, *shape: int | str) -> str:
        """States enter and leave in fp32, so that one config fits every precision."""
        return self.node("Cast", self.input(name, *shape, kind=TensorProto.FLOAT), to=self.real)

    def states_out(self, name: str, value: str, *shape: int | str) -> None:
        self.output(name, self.node("Cast", value, to=TensorProto.FLOAT), *shape)

    def linear(self, x: str, layer: Affine, reach: float | None = None, after_gelu: bool = False) -> str:
        """`layer(x)`. Given `x`'s `reach`, int8 needs two nodes; without it, each row is scaled by its own peak."""
        if self.precision != "int8":
            return self.node("Add", self.node("MatMul", x, layer.weight), layer.bias)
        scales = layer.weight.abs().amax(0).clamp(min=1e-12) / 127
        matrix = (layer.weight / scales).round_().to(torch.int8)
        zero = np.uint8(16 if after_gelu else 128)  # GELU's output is nearly all positive
        step = np.float32((reach or 1) / (255 - int(zero)))
        if reach:
            rounded = self.node("QuantizeLinear", x, step, zero)
            return self.node(
                "MatMulIntegerToFloat", rounded, matrix, step, scales, zero, "", layer.bias, domain=MICROSOFT
            )
        peak = self.node("ReduceMax", x if after_gelu else self.node("Abs", x), [1])
        peak = self.node("Max", peak, np.float32(GELU_FLOOR / (step * zero) if after_gelu else 1e-6))
        rounded = self.node("QuantizeLinear", self.node("Div", x, peak), step, zero)
        product = self.node("MatMulIntegerToFloat", rounded, matrix, peak, scales * float(step), zero, domain=MICROSOFT)
        return self.node("Add", product, layer.bias)  # apart, or the operator would scale it by the row's peak

    def norm(self, x: str, norm: nn.LayerNorm) -> str:
        return self.node("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)

    def normed_linear(self, x: str, norm: nn.LayerNorm, layer: Affine, by_row: bool = False) -> str:
        """`layer(norm(x))`.

        A few of GPT-2's dimensions are far off centre or far wider than the rest, and would use up the 256 levels. So
        they are centred, and part of their width moves into the weights, as in SmoothQuant.
        """
        spread = self.spreads[norm]
        layer = layer.after(norm.weight, norm.bias)
        width = spread.reach**SMOOTHING / layer.weight.abs().amax(1).clamp(min=1e-6) ** (1 - SMOOTHING)
        normal = self.node("LayerNormalization", x, 1 / width, -spread.mean / width, epsilon=norm.eps)
        return self.linear(
            normal, layer.after(width, spread.mean), None if by_row else float((spread.reach / width).max())
        )

    def attention(
        self, x: str, norm: nn.LayerNorm, qkv: nn.Module, out: nn.Module, head_count: int, keep: str | None = None
    ) -> str:
        """Fused causal attention that appends to this block's cache in place. Only the rows in `keep` go on."""
        # Keys and values are centred and scaled to reach 1, so one scale fits an int8 cache. The softmax ignores
        # the keys' shift, the queries undo their scale, and `out` undoes both for the values.
        _, key_mean, value_mean = self.spreads[qkv].mean.chunk(3)
        _, key_reach, value_reach = self.spreads[qkv].reach.chunk(3)
        scale = torch.cat([key_reach, 1 / key_reach, 1 / value_reach])
        shift = torch.cat([torch.zeros_like(key_mean), key_mean, value_mean])
        layer, size = Affine.of(qkv), len(key_mean)
        packed = self.normed_linear(x, norm, Affine(layer.weight * scale, (layer.bias - shift) * scale))

        quantised = self.precision == "int8"
        kind = TensorProto.INT8 if quantised else self.real
        shape = ("slots", head_count, "slot_length", size // head_count)
        numbers = (self._cache_count, self._cache_count + 1)
        self._cache_count += 2
        present = tuple(f"present_{number}" for number in numbers)
        cache_step = np.array([1 / 127], np.float32) if quantised else ""
        mixed = self.node(
            "GroupQueryAttention",
            *(self.node("Gather", packed, self.input("pad_index", "slots", "longest")), "", ""),
            *(self.input(f"past_{number}", *shape, kind=kind) for number in numbers),
            *(self.input("last_positions", "slots"), self.input("max_length", 1), "", "", "", "", ""),
            *(cache_step, cache_step, "", "", self.input("query_counts", "slots")),
            also=present,
            domain=MICROSOFT,
            num_heads=head_count,
            kv_num_heads=head_count,
            **(
                {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
                if quantised
                else {}
            ),
        )
        for name in present:
            self.output(name, name, *shape, kind=kind)
        rows = self.input("pack_index", "token_count")
        mixed = self.node(
            "Gather", self.node("Reshape", mixed, [-1, size]), self.node("Gather", rows, keep) if keep else rows
        )
        return self.linear(mixed, Affine.of(out).after(value_reach, value_mean), reach=1)  # a mean of values

    def feed_forward(self, x: str, norm: nn.LayerNorm, widen: nn.Module, narrow: nn.Module) -> str:
        inner = self.node("FastGelu", self.normed_linear(x, norm, Affine.of(widen)), domain=MICROSOFT)
        return self.linear(inner, Affine.of(narrow), after_gelu=True)
