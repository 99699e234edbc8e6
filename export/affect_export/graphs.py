"""The cached decoders as ONNX graphs. They mirror the PyTorch models, and the parity gate holds them to those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from affect_export.builder import MICROSOFT
from affect_export.layers import Affine, LayerBuilder
from affect_server.prompt import Column, Role
from affect_training.drafter import Drafter
from affect_training.eccrg import Eccrg
from affect_training.rdr.generator import Generator


def lm_a(graph: LayerBuilder, model: Eccrg) -> None:
    """Gives each token's state with its cue's embedding beside it, since only this part has the embeddings."""
    token, cue = graph.lookup(model.gpt2.wte.weight, _column(graph, Column.TOKEN), _column(graph, Column.CUE))
    x = graph.node("Add", token, graph.node("Gather", model.gpt2.wpe.weight, _column(graph, Column.POSITION)))
    x = _blocks(graph, x, model.lm_a, model.heads)
    cue = graph.node("LayerNormalization", graph.node("Sub", cue, model.mean_embedding), torch.ones(model.size))
    graph.states_out("output", graph.node("Concat", x, cue, axis=1), "token_count", 2 * model.size)


def ecc_layer(graph: LayerBuilder, model: Eccrg) -> None:
    ecc, role = model.ecc, _column(graph, Column.ROLE)
    states = graph.states_in("states", "token_count", 2 * model.size)
    state = graph.node("Split", states, also=("cue",), axis=1, num_outputs=2)
    standard = graph.node("Div", graph.node("Sub", state, ecc.mean), ecc.std)
    change = graph.node("Mul", graph.node("Gather", ecc.cue_gain.weight, role), graph.linear("cue", Affine.of(ecc.cue)))
    change = graph.node("Add", change, graph.node("Gather", ecc.role.weight, role))
    change = graph.node("Add", change, graph.node("Gather", ecc.emotion.weight, _column(graph, Column.EMOTION)))
    x = graph.node("Add", standard, change)
    change = graph.node("Add", change, graph.attention(x, ecc.attention_norm, ecc.qkv, ecc.attention_out, model.heads))
    x = graph.node("Add", standard, change)
    change = graph.node("Add", change, graph.feed_forward(x, ecc.ffn_norm, ecc.ffn_in, ecc.ffn_out))
    scales = torch.stack([ecc.std * (each >= Role.FREE) for each in Role])  # the context passes through unchanged
    changed = graph.node("Add", state, graph.node("Mul", change, graph.node("Gather", scales, role)))
    graph.states_out("output", changed, "token_count", model.size)


def lm_b(graph: LayerBuilder, model: Eccrg) -> None:
    """Gives logits for the rows in `last_index`, and their final states for the drafter."""
    x = graph.states_in("states", "token_count", model.size)
    x = _blocks(graph, x, model.lm_b, model.heads, keep=graph.input("last_index", "output_count"))
    _logits(graph, x, model.gpt2)
    graph.states_out("final_states", graph.norm(x, model.gpt2.ln_f), "output_count", model.size)


def generator(graph: LayerBuilder, model: Generator) -> None:
    gpt2 = model.base.transformer
    [x] = graph.lookup(gpt2.wte.weight, _column(graph, Column.TOKEN))
    for table, column in ((model.polarity, Column.EMOTION), (gpt2.wpe, Column.POSITION)):
        x = graph.node("Add", x, graph.node("Gather", table.weight, _column(graph, column)))
    _logits(graph, _blocks(graph, x, gpt2.h, gpt2.config.n_head, keep=graph.input("last_index", "output_count")), gpt2)


def drafter(graph: LayerBuilder, model: Eccrg, network: Drafter) -> None:
    """From a final state and the token that followed it, the next final state and its logits over the shortlist."""
    state = graph.states_in("states", "count", model.size)
    embeddings = model.gpt2.wte.weight - model.mean_embedding
    [token] = graph.lookup(network.embed(embeddings), graph.input("tokens", "count"))
    standard = graph.node("Div", graph.node("Sub", state, network.mean), network.std)
    x = graph.node("Add", graph.linear(standard, Affine.of(network.state_in)), token)
    for block in network.blocks:
        norm, widen, _, narrow = block.children()
        normal = graph.node("LayerNormalization", x, norm.weight, norm.bias)
        inner = graph.node("FastGelu", graph.linear(normal, Affine.of(widen)), domain=MICROSOFT)
        x = graph.node("Add", x, graph.linear(inner, Affine.of(narrow), after_gelu=True))
    out = Affine.of(network.state_out)
    out = Affine(out.weight * network.std, out.bias * network.std + network.mean)
    head = embeddings[network.shortlist].T
    graph.states_out("next_states", graph.linear(x, out), "count", model.size)
    graph.states_out("logits", graph.linear(x, Affine(out.weight @ head, out.bias @ head)), "count", head.shape[1])


def _logits(graph: LayerBuilder, x: str, gpt2: Any) -> None:
    # Centring leaves the softmax as it is. Without it, int8 spends its levels on an offset that all tokens share.
    head = (gpt2.wte.weight - gpt2.wte.weight.mean(0)).T
    logits = graph.normed_linear(x, gpt2.ln_f, Affine(head, torch.zeros(head.shape[1])), by_row=True)
    graph.states_out("output", logits, "output_count", head.shape[1])


def _blocks(graph: LayerBuilder, x: str, blocks: Sequence[Any], head_count: int, keep: str | None = None) -> str:
    """GPT-2 blocks. Once the last has cached its keys and values, only the rows in `keep` go on."""
    for block in blocks:
        kept = keep if block is blocks[-1] else None
        mixed = graph.attention(x, block.ln_1, block.attn.c_attn, block.attn.c_proj, head_count, kept)
        x = graph.node("Add", graph.node("Gather", x, kept) if kept else x, mixed)
        x = graph.node("Add", x, graph.feed_forward(x, block.ln_2, block.mlp.c_fc, block.mlp.c_proj))
    return x


def _column(graph: LayerBuilder, column: Column) -> str:
    return graph.node("Gather", graph.input("tokens", "token_count", len(Column)), np.int64(column), axis=1)
