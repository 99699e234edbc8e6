"""The retriever and the classifiers as ONNX graphs. They mirror `affect_training.rdr.encoders`.

The tokens are packed, so the matrix products spend nothing on padding. Only attention and pooling see it.
"""

from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from affect_export.builder import MICROSOFT
from affect_export.layers import Affine, LayerBuilder
from affect_training.rdr.encoders import Classifier, Encoder


def encoder(graph: LayerBuilder, model: Encoder) -> None:
    node = graph.node
    tokens = graph.input("tokens", "texts", "width")
    lengths = node("ReduceSum", _real(graph, tokens), [1], keepdims=0)
    tokens = node("Slice", tokens, [0], node("Cast", node("ReduceMax", lengths), to=TensorProto.INT64), [1])
    real = _real(graph, tokens)  # [texts, longest]
    places = node("NonZero", real)  # [2, tokens]: each token's text and position
    pack_index = node("Reshape", node("NonZero", node("Reshape", real, [-1])), [-1])
    counts = node("CumSum", node("Reshape", real, [-1]), np.int64(0))
    pad_index = node("Reshape", node("Sub", counts, np.int32(1)), node("Shape", real))
    firsts = node("Gather", pad_index, np.int64(0), axis=1)

    table, first_only = model.base.embeddings, isinstance(model, Classifier)
    [x] = graph.lookup(table.word_embeddings.weight, node("Gather", node("Reshape", tokens, [-1]), pack_index))
    positions = table.position_embeddings.weight[model.first_position :] + table.token_type_embeddings.weight[0]
    x, norm = node("Add", x, node("Gather", positions, node("Gather", places, np.int64(1)))), table.LayerNorm
    # From here on, `x` is a state before its `norm`, so that `normed_linear` can fold the norm into its weights.
    for layer in model.base.encoder.layer:
        keep = firsts if first_only and layer is model.base.encoder.layer[-1] else None
        rows = node("Gather", pack_index, keep) if keep else pack_index
        mixed = _attention(graph, x, norm, layer.attention, model.heads, (pad_index, lengths, rows))
        x = node("Add", graph.norm(node("Gather", x, keep) if keep else x, norm), mixed)
        norm = layer.attention.output.LayerNorm
        inner = graph.normed_linear(x, norm, Affine.of(layer.intermediate.dense))
        inner = node("FastGelu" if graph.precision == "int8" else "Gelu", inner, domain=MICROSOFT)
        x = node("Add", graph.norm(x, norm), graph.linear(inner, Affine.of(layer.output.dense), after_gelu=True))
        norm = layer.output.LayerNorm
    x = graph.norm(x, norm)
    # Sums rather than matrix products, whose rounding would depend on the number of texts.
    if isinstance(model, Classifier):
        products = node("Mul", node("Unsqueeze", x, [1]), model.head.weight)
        graph.output("output", node("Add", _sum(graph, products, 2), model.head.bias), "texts", len(model.head.bias))
    else:
        weights = node("Unsqueeze", node("Cast", real, to=TensorProto.FLOAT), [2])
        x = _sum(graph, node("Mul", node("Gather", x, pad_index), weights), 1)
        # Hides the size from shape inference. Triton's own backend wants a known size named in the config.
        shape = node("Concat", node("Shape", lengths), [-1], axis=0)
        graph.output("output", node("Reshape", node("LpNormalization", x), shape), "texts", "size")


def _real(graph: LayerBuilder, tokens: str) -> str:
    return graph.node("Cast", graph.node("GreaterOrEqual", tokens, np.int32(0)), to=TensorProto.INT32)


def _sum(graph: LayerBuilder, x: str, axis: int) -> str:
    """Adds in order, whatever the shape."""
    return graph.node("Gather", graph.node("CumSum", x, np.int64(axis)), np.int64(-1), axis=axis)


def _attention(
    graph: LayerBuilder, x: str, norm: Any, block: Any, head_count: int, indices: tuple[str, str, str]
) -> str:
    """`indices` pads the rows, gives the texts' lengths, and picks the rows that go on."""
    pad_index, lengths, pack_index = indices
    query, key, value = map(Affine.of, (block.self.query, block.self.key, block.self.value))
    # Values are centred and scaled to reach 1, and so then does their mean. The output layer undoes that.
    spread = graph.spreads[block.self.value]
    weight = torch.cat([query.weight, key.weight, value.weight / spread.reach], 1)
    bias = torch.cat([query.bias, key.bias, (value.bias - spread.mean) / spread.reach])
    padded = graph.node("Gather", graph.normed_linear(x, norm, Affine(weight, bias)), pad_index)
    others = f"{padded}_keys", f"{padded}_values"
    queries = graph.node("Split", padded, also=others, axis=2, num_outputs=3)
    mixed = graph.node("MultiHeadAttention", queries, *others, "", lengths, domain=MICROSOFT, num_heads=head_count)
    mixed = graph.node("Gather", graph.node("Reshape", mixed, [-1, len(query.bias)]), pack_index)
    return graph.linear(mixed, Affine.of(block.output.dense).after(spread.reach, spread.mean), reach=1)
