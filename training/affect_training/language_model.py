"""Stage 1: tune GPT-2 on dialogue.

affectserve train language-model --data dialogues.jsonl --base-model openai-community/gpt2 --out runs/lm
"""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_training.batches import length_batches
from affect_training.checkpoint import (
    CheckpointConfig,
    load_base,
    load_encoder,
    pin,
    record_of,
    save_language_model,
    with_adapter,
)
from affect_training.corpora import Dialogue, read_dialogues
from affect_training.loop import DEVICE, RunSettings, compute_dtype, fit, lower_frozen_layers

IGNORED = -100


@dataclass(frozen=True, kw_only=True)
class DialogueSettings(RunSettings):
    data: tuple[Path, ...] = flag("dialogue files")
    shares: tuple[float, ...] = flag("how much each file counts; by default, its number of turns", (), low=0)

    def read(self, least_turns: int = 2) -> list[tuple[list[Dialogue], float]]:
        """Each file's dialogues and its share of the examples. Shares add up to 1."""
        if self.shares and (len(self.shares) != len(self.data) or not any(self.shares)):
            raise AffectError(
                f"--shares needs a number for each of the {len(self.data)} files, not all 0; got {list(self.shares)}"
            )
        corpora = [read_dialogues(path, least_turns) for path in self.data]
        shares = self.shares or [sum(map(len, dialogues)) for dialogues in corpora]
        return [(dialogues, share / sum(shares)) for dialogues, share in zip(corpora, shares, strict=True)]


@dataclass(frozen=True, kw_only=True)
class LanguageModelSettings(DialogueSettings):
    base_model: str = flag("a GPT-2 on the Hugging Face hub or in a folder", "openai-community/gpt2-medium")
    revision: str = flag("its revision; the checkpoint records the commit", "main")
    lora_rank: int = flag("rank of the adapters; 0 tunes every weight", 8, low=0)
    steps: int = flag("optimiser steps", 320, low=1)
    batch_size: int = flag("dialogues in a step", 12, low=1)
    max_tokens: int = flag("most tokens taken from one dialogue", 128, low=8, high=1024)
    learning_rate: float | None = flag(
        "peak learning rate (default: 1e-3 for adapters, 5e-5 for full tuning)", None, low=0
    )


def lower_frozen_precision(model: nn.Module, gpt2: GPT2LMHeadModel) -> None:
    """Store the frozen layers and the head in the compute type."""
    lower_frozen_layers(model, Conv1D)
    embeddings = gpt2.transformer.wte.weight
    if not embeddings.requires_grad:
        # Centring leaves the softmax as it is, and brings logits from about -100 to near 0, where bf16 is exact enough.
        gpt2.lm_head.weight = nn.Parameter((embeddings - embeddings.mean(0)).to(compute_dtype()), requires_grad=False)


def train_language_model(settings: LanguageModelSettings) -> None:
    corpora = settings.read()
    name, revision = pin(settings.base_model, settings.revision)
    gpt2 = load_base(name, revision)
    config = CheckpointConfig(name, revision, settings.lora_rank, training={"language_model": record_of(settings)})
    encoder = load_encoder(config)
    max_tokens = min(settings.max_tokens, gpt2.config.n_positions)

    rng = random.Random(settings.seed)
    parts: list[tuple[int, ...]] = []
    for dialogues, share in corpora:
        wanted = len(parts) + share * settings.steps * settings.batch_size
        order: list[Dialogue] = []
        while len(parts) < wanted:
            order = order or rng.sample(dialogues, len(dialogues))
            turns = order.pop()
            # A long dialogue gives a window that ends anywhere; a short one is taken whole.
            end = max(rng.randint(2, len(turns)), min(len(turns), 6))
            parts.append(encoder.join(encoder.fit(turns[:end], max_tokens) or [encoder.encode(turns[0])])[:max_tokens])
    batches = length_batches(parts, len, settings.batch_size, settings.steps, settings.seed)

    torch.manual_seed(settings.seed)
    model = with_adapter(gpt2, settings.lora_rank) if settings.lora_rank else gpt2
    lower_frozen_precision(model, gpt2)
    model.to(DEVICE)

    def losses(step: int) -> dict[str, Tensor]:
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(part) for part in batches[step]], True, IGNORED).to(DEVICE)
        logits = model(input_ids=tokens[:, :-1].clamp(min=0), use_cache=False).logits
        return {"total": functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=IGNORED)}

    rate = settings.learning_rate or (1e-3 if settings.lora_rank else 5e-5)
    fit(
        model,
        [{"params": [value for value in model.parameters() if value.requires_grad], "lr": rate}],
        losses,
        settings.steps,
        settings,
    )
    save_language_model(model, settings.out)
    config.save(settings.out)
