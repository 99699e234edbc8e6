"""ECCRG's three parts as ONNX graphs. They mirror `affect_training.eccrg`, and the parity gate holds them to it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor, nn
from torch.nn import functional

from affect_export.builder import WEIGHTS, Affine, GraphBuilder, Precision, Spread
from affect_server.prompt import Column, Role
from affect_training.eccrg import Batch, Eccrg


def measure_spreads(model: Eccrg, batch: Batch) -> dict[nn.Module, Spread]:
    seen: dict[nn.Module, list[Tensor]] = {module: [] for module in model.modules() if isinstance(module, nn.LayerNorm)}
    hooks = [
        norm.register_forward_pre_hook(
            lambda norm, inputs: seen[norm].append(functional.layer_norm(inputs[0], [model.size]))
        )
        for norm in seen
    ]
    model(batch)
    for hook in hooks:
        hook.remove()
    spreads = {}
    for norm, parts in seen.items():
        rows = torch.cat(parts)
        spreads[norm] = Spread(rows.mean(0), 3 * rows.std(0))
    return spreads


def write_graph(model: Eccrg, part: str, precision: Precision, spreads: dict[nn.Module, Spread], folder: Path) -> None:
    with (folder / WEIGHTS).open("wb") as weights:
        graph = GraphBuilder(weights, precision, spreads, model.heads, model.size)
        graph.save(*_PARTS[part](graph, model), folder)


def _lm_a(graph: GraphBuilder, model: Eccrg) -> tuple[str, int]:
    """Gives each token's state with its cue's embedding beside it, since only this part has the embeddings."""
    table = graph.constant(model.gpt2.wte.weight.to(torch.float16 if graph.precision == "int8" else torch.float32))
    token, cue = (
        graph.node("Cast", graph.node("Gather", table, _column(graph, column)), to=TensorProto.FLOAT)
        for column in (Column.TOKEN, Column.CUE)
    )
    x = graph.node("Add", token, graph.node("Gather", model.gpt2.wpe.weight, _column(graph, Column.POSITION)))
    x = _blocks(graph, x, model.lm_a)
    cue = graph.node("LayerNormalization", graph.node("Sub", cue, model.mean_embedding), torch.ones(model.size))
    return graph.node("Concat", x, cue, axis=1), 2 * model.size


def _ecc_layer(graph: GraphBuilder, model: Eccrg) -> tuple[str, int]:
    ecc, role = model.ecc, _column(graph, Column.ROLE)
    states = graph.input("states", "token_count", 2 * model.size, kind=TensorProto.FLOAT)
    state = graph.node("Split", states, also=("cue",), axis=1, num_outputs=2)
    standard = graph.node("Div", graph.node("Sub", state, ecc.mean), ecc.std)
    change = graph.node("Mul", graph.node("Gather", ecc.cue_gain.weight, role), graph.product("cue", ecc.cue.weight.T))
    change = graph.node("Add", change, graph.node("Gather", ecc.role.weight, role))
    change = graph.node("Add", change, graph.node("Gather", ecc.emotion.weight, _column(graph, Column.EMOTION)))
    qkv = graph.linear(*graph.normalise(graph.node("Add", standard, change), ecc.attention_norm, _affine(ecc.qkv)))
    change = graph.node("Add", change, graph.linear(graph.attention(qkv), _affine(ecc.attention_out)))
    mixed = graph.node("Add", standard, change)
    change = graph.node(
        "Add", change, graph.feed_forward(mixed, ecc.ffn_norm, _affine(ecc.ffn_in), _affine(ecc.ffn_out))
    )
    scales = torch.stack([ecc.std * (each >= Role.FREE) for each in Role])  # the context passes through unchanged
    return graph.node("Add", state, graph.node("Mul", change, graph.node("Gather", scales, role))), model.size


def _lm_b(graph: GraphBuilder, model: Eccrg) -> tuple[str, int]:
    """Gives logits for the last token of each sequence."""
    x = graph.input("states", "token_count", model.size, kind=TensorProto.FLOAT)
    x = _blocks(graph, x, model.lm_b, keep=graph.input("last_index", "output_count"))
    # Centring leaves the softmax as it is. Without it, int8 spends its levels on an offset that all tokens share.
    head = (model.gpt2.wte.weight - model.mean_embedding).T
    return graph.linear(*graph.normalise(x, model.gpt2.ln_f, Affine(head, torch.zeros(head.shape[1])))), head.shape[1]


def _blocks(graph: GraphBuilder, x: str, blocks: Sequence[Any], keep: str | None = None) -> str:
    """GPT-2 blocks. Once the last has cached its keys and values, only the rows in `keep` go on."""
    for block in blocks:
        mixed = graph.attention(graph.linear(*graph.normalise(x, block.ln_1, _affine(block.attn.c_attn))))
        if keep and block is blocks[-1]:
            x, mixed = graph.node("Gather", x, keep), graph.node("Gather", mixed, keep)
        x = graph.node("Add", x, graph.linear(mixed, _affine(block.attn.c_proj)))
        x = graph.node("Add", x, graph.feed_forward(x, block.ln_2, _affine(block.mlp.c_fc), _affine(block.mlp.c_proj)))
    return x


def _column(graph: GraphBuilder, column: Column) -> str:
    return graph.node("Gather", graph.input("tokens", "token_count", len(Column)), np.int64(column), axis=1)


def _affine(layer: Any) -> Affine:
    """GPT-2's Conv1D stores [inputs, outputs]; Linear stores the transpose."""
    return Affine(layer.weight.T if isinstance(layer, nn.Linear) else layer.weight, layer.bias)


_PARTS: dict[str, Callable[[GraphBuilder, Eccrg], tuple[str, int]]] = {
    "lm_a": _lm_a,
    "ecc_layer": _ecc_layer,
    "lm_b": _lm_b,
}
