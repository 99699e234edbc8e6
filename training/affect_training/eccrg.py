"""ECCRG in PyTorch: GPT-2 split into LM_A and LM_B, with the ECC-layer between them.

States are packed, [tokens, size], and padded only around attention, so a batch of mixed lengths wastes no products.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GPT2LMHeadModel

from affect_server.prompt import Column, Prompt, Role, Row

Past = list[tuple[Tensor, Tensor]]  # keys and values of each block, [batch, heads, length, head size]


@dataclass(frozen=True)
class Segment:
    """One run of tokens from each sequence in a batch."""

    rows: Tensor  # [tokens, columns]
    mask: Tensor  # [batch, longest], true where there is a token
    places: Tensor  # [tokens], each token's index in the flattened mask

    @classmethod
    def of(cls, sequences: Sequence[Sequence[Row]], device: torch.device) -> Segment:
        lengths = torch.tensor([len(rows) for rows in sequences], device=device)
        rows = torch.tensor([row for rows in sequences for row in rows], dtype=torch.long, device=device)
        mask = torch.arange(max(int(lengths.max()), 1), device=device) < lengths[:, None]
        return cls(rows.view(-1, len(Column)), mask, mask.flatten().nonzero()[:, 0])

    @property
    def offsets(self) -> Tensor:
        """[tokens], each token's place in its own run"""
        return self.places % self.mask.shape[1]

    def pad(self, packed: Tensor) -> Tensor:
        """[tokens, size] to [batch, longest, size]"""
        return (
            packed.new_zeros(self.mask.numel(), packed.shape[-1])
            .index_copy(0, self.places, packed)
            .unflatten(0, self.mask.shape)
        )

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def split_heads(self, qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
        """[tokens, 3 * size] to queries, keys and values, each [batch, heads, longest, head size]"""
        return self.pad(qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, earlier: Sequence[Segment]) -> Tensor:
        """Causal attention of this segment over the `earlier` ones and itself; returns [tokens, size]."""
        batch, length = self.mask.shape
        causal = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().expand(batch, -1, -1)
        visible = torch.cat([*(other.mask[:, None].expand(-1, length, -1) for other in earlier), causal], -1)
        # Written out, because the fused kernel's backward pass in bf16 is ten times slower on a CPU.
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        mixed = scores.masked_fill_(~visible[:, None], -torch.inf).softmax(-1) @ value
        return self.pack(mixed.transpose(1, 2).flatten(2))


@dataclass(frozen=True)
class Batch:
    """Prompts with their replies. `reply` starts at the context's last token, the first that the ECC-layer changes."""

    condition: Segment
    context: Segment
    reply: Segment

    @classmethod
    def of(cls, prompts: Sequence[Prompt], replies: Sequence[Sequence[int]], device: torch.device) -> Batch:
        dialogues = [
            (prompt.dialogue_rows(reply), len(prompt.context) - 1)
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        return cls(
            Segment.of([prompt.condition_rows() for prompt in prompts], device),
            Segment.of([rows[:start] for rows, start in dialogues], device),
            Segment.of([rows[start:] for rows, start in dialogues], device),
        )


class EccLayer(nn.Module):
    """A transformer block whose keys and values start with the condition's (the paper's equation 6).

    It works on LM_A's states standardised per dimension, because a few of GPT-2's dimensions dwarf the rest. Its input
    also gets a hint: embeddings of the role, the emotion and the cue token.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, size: int, heads: int, inner_size: int, emotion_count: int) -> None:
        super().__init__()
        self.heads = heads
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        self.role = nn.Embedding(len(Role), size)
        self.emotion = nn.Embedding(1 + emotion_count, size, padding_idx=0)
        self.cue_gain = nn.Embedding(len(Role), size)
        self.cue = nn.Linear(size, size, bias=False)
        self.attention_norm = nn.LayerNorm(size)
        self.qkv = nn.Linear(size, 3 * size)
        self.attention_out = nn.Linear(size, size)
        self.ffn_norm = nn.LayerNorm(size)
        self.ffn_in = nn.Linear(size, inner_size)
        self.ffn_out = nn.Linear(inner_size, size)

        # The layer starts as the identity, except that it passes the cue on. Copying does not emerge in a short run.
        for silent in (self.role, self.emotion, self.cue_gain, self.attention_out, self.ffn_out):
            for value in silent.parameters():
                nn.init.zeros_(value)
        nn.init.eye_(self.cue.weight)
        with torch.no_grad():
            self.cue_gain.weight[[Role.CONTENT, Role.SENTENCE, Role.SAYING]] = 1.0
            self.cue_gain.weight[Role.PENDING] = 0.3

    def forward(self, segments: Sequence[Segment], states: Sequence[Tensor], cues: Sequence[Tensor]) -> Tensor:
        """New states for the last segment, which attends to all of them."""
        keys, values = [], []
        for segment, state, cue in zip(segments, states, cues, strict=True):
            role, emotion = segment.rows[:, Column.ROLE], segment.rows[:, Column.EMOTION]
            standard = (state - self.mean) / self.std
            change = self.role(role) + self.emotion(emotion) + self.cue_gain(role) * self.cue(cue)
            query, key, value = segment.split_heads(self.qkv(self.attention_norm(standard + change)), self.heads)
            keys.append(key)
            values.append(value)
        change = change + self.attention_out(
            segment.attend(query, torch.cat(keys, 2), torch.cat(values, 2), segments[:-1])
        )
        change = change + self.ffn_out(
            functional.gelu(self.ffn_in(self.ffn_norm(standard + change)), approximate="tanh")
        )
        return state + self.std * change


class Eccrg(nn.Module):
    mean_embedding: Tensor

    def __init__(self, language_model: GPT2LMHeadModel, split: int, ecc_inner_size: int, emotion_count: int) -> None:
        super().__init__()
        self.language_model = language_model
        self.gpt2 = language_model.transformer
        self.head = language_model.lm_head
        self.heads: int = language_model.config.n_head
        self.size: int = language_model.config.n_embd
        self.lm_a: list[Any] = list(self.gpt2.h)[:split]
        self.lm_b: list[Any] = list(self.gpt2.h)[split:]
        self.ecc = EccLayer(self.size, self.heads, ecc_inner_size, emotion_count)
        self.register_buffer("mean_embedding", self.gpt2.wte.weight.detach().mean(0), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        """Logits after each token of `batch.reply`, [tokens, vocabulary]. Gradients reach the ECC-layer only."""
        return self.head(self.final_states(batch))

    def final_states(self, batch: Batch) -> Tensor:
        segments = batch.condition, batch.context, batch.reply
        with torch.no_grad():
            condition, _ = self.encode(batch.condition)
            context, past = self.encode(batch.context)
            reply, _ = self.run(self.lm_a, self.embed(batch.reply), batch.reply, batch.context, past)
            _, past = self.run(self.lm_b, context, batch.context)
            cues = [
                functional.layer_norm(self.gpt2.wte(s.rows[:, Column.CUE]) - self.mean_embedding, [self.size])
                for s in segments
            ]
        reply = self.ecc(segments, (condition, context, reply), cues)
        reply, _ = self.run(self.lm_b, reply, batch.reply, batch.context, past)
        return self.gpt2.ln_f(reply)

    def embed(self, segment: Segment) -> Tensor:
        embedded: Tensor = self.gpt2.wte(segment.rows[:, Column.TOKEN]) + self.gpt2.wpe(
            segment.rows[:, Column.POSITION]
        )
        return embedded

    def encode(self, segment: Segment) -> tuple[Tensor, Past]:
        """LM_A on a segment that nothing precedes."""
        return self.run(self.lm_a, self.embed(segment), segment)

    def run(
        self,
        blocks: Sequence[Any],
        state: Tensor,
        segment: Segment,
        earlier: Segment | None = None,
        past: Past | None = None,
    ) -> tuple[Tensor, Past]:
        """Pass `state` through GPT-2 blocks, after the `earlier` segment whose keys and values are `past`."""
        present = []
        if not len(state):
            return state, []
        for at, block in enumerate(blocks):
            query, key, value = segment.split_heads(block.attn.c_attn(block.ln_1(state)), self.heads)
            present.append((key, value))
            if past:
                key, value = torch.cat([past[at][0], key], 2), torch.cat([past[at][1], value], 2)
            state = state + block.attn.c_proj(segment.attend(query, key, value, [earlier] if earlier else []))
            state = state + block.mlp(block.ln_2(state))
        return state, present
