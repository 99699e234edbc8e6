"""Tune a sentence encoder so that a context lies nearest to its own reply.

affectserve train retriever --data dialogues.jsonl --out runs/retriever
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from affect_server.flags import flag
from affect_server.rdr.inputs import InputEncoder
from affect_training.batches import run_rows
from affect_training.checkpoint import load_tokenizer
from affect_training.language_model import DialogueSettings
from affect_training.loop import lower_frozen_layers
from affect_training.rdr import component
from affect_training.rdr.pairs import pair_batches

SHARPNESS = 20  # turns cosines into logits
ECHO_EVERY = 3


@dataclass(frozen=True, kw_only=True)
class RetrieverSettings(DialogueSettings, component.ComponentSettings):
    base_model: str = flag("a BERT-family sentence encoder", "sentence-transformers/all-MiniLM-L6-v2")
    lora_rank: int = flag("rank of the adapters; 0 tunes every weight", 32, low=0)
    steps: int = flag("optimiser steps", 1200, low=1)
    batch_size: int = flag("pairs in a step; each reply is a wrong answer to the other contexts", 64, low=2)
    learning_rate: float = flag("peak learning rate; about 5e-5 suits full tuning", 1e-3, low=0)


def train_retriever(settings: RetrieverSettings) -> None:
    config = settings.config("retriever", settings.lora_rank)
    model = component.build(config, settings.seed)
    lower_frozen_layers(model, nn.Linear)
    encoder = InputEncoder(load_tokenizer(config.base_model, config.revision))
    batches = pair_batches(settings, encoder, settings.batch_size, settings.steps)

    def losses(step: int) -> dict[str, Tensor]:
        pairs = batches[step]
        # Some last turns compete too. A sentence encoder would otherwise prefer an echo of the user to an answer.
        answers = [pair.reply for pair in pairs] + [pair.context[-1] for pair in pairs[::ECHO_EVERY]]
        contexts = run_rows(model, [encoder.dialogue_row(pair.context) for pair in pairs], len(pairs))
        replies = run_rows(model, [encoder.text_row(answer) for answer in answers], len(pairs) // 2 + 1)
        with torch.autocast(contexts.device.type, enabled=False):
            scores = SHARPNESS * contexts @ replies.T
        right = torch.arange(len(pairs), device=scores.device)
        total = functional.cross_entropy(scores, right) + functional.cross_entropy(scores.T[: len(pairs)], right)
        return {"total": total / 2, "first": (scores.argmax(1) == right).float().mean()}

    component.train(model, losses, config, settings)
