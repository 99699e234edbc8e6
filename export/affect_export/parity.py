"""The parity gate: the exported parts, run step by step through the serving code, against one PyTorch pass."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from affect_export.layers import Precision
from affect_server.backend.part import Part, PartSettings
from affect_server.errors import AffectError
from affect_server.step import Field
from affect_training.examples import Example

LIMITS = {"fp32": {"max_log_probability_error": 1e-3}, "int8": {"kl": 0.02, "perplexity_change": 0.03}}
BATCH_SIZE = 16


def check_parity(
    model: Callable[[Sequence[Example]], Tensor],
    folders: Sequence[Path],
    precision: Precision,
    examples: Sequence[Example],
    separator: int,
) -> dict[str, float]:
    """The figures over the replies' tokens. Raises `AffectError` if one is past its limit."""
    errors, divergences, changes = [], [], []
    parts = [Part(folder, PartSettings(cache_bytes=2**34)) for folder in folders]
    ordered = sorted(examples, key=lambda example: len(example.prompt.context))
    for start in range(0, len(ordered), BATCH_SIZE):
        batch = ordered[start : start + BATCH_SIZE]
        expected = model(batch).log_softmax(-1)
        actual = _cached_logits(parts, batch).log_softmax(-1)
        targets = torch.tensor([token for example in batch for token in (*example.reply, separator)])
        gap = expected - actual
        errors.append(gap.abs().amax(1))
        divergences.append((expected.exp() * gap).sum(1))
        changes.append(gap.gather(1, targets[:, None]))
    figures = {
        "max_log_probability_error": torch.cat(errors).max().item(),
        "kl": torch.cat(divergences).mean().item(),
        "perplexity_change": torch.cat(changes).mean().expm1().item(),
    }
    return enforce(figures, LIMITS[precision], precision) | {"token_count": len(torch.cat(errors))}


def enforce(figures: dict[str, float], limits: dict[str, float], precision: Precision) -> dict[str, float]:
    """The figures that have limits. Raises `AffectError` if one is past its limit."""
    for name, limit in limits.items():
        if not abs(figures[name]) <= limit:
            raise AffectError(
                f"the {precision} export fails the parity gate: {name} is {figures[name]:.4g}; the limit is {limit}"
            )
    return {name: figures[name] for name in limits}


def _cached_logits(parts: Sequence[Part], examples: Sequence[Example]) -> Tensor:
    """Prefill, then feed the true replies a token a step. Rows are in the order of a full pass."""
    logits: list[list[Tensor]] = [[] for _ in examples]
    longest = max(len(example.prompt.context) + len(example.reply) for example in examples)
    for fed in range(max(len(example.reply) for example in examples) + 1):
        live = [at for at, example in enumerate(examples) if fed <= len(example.reply)]
        sequences, rows = np.zeros((len(live), len(Field)), np.int64), []
        for fields, at in zip(sequences, live, strict=True):
            prompt = examples[at].prompt
            position = len(prompt.context) + fed - 1 if fed else 0
            condition, dialogue = prompt.condition_rows(), prompt.dialogue_rows(examples[at].reply[:fed], position)
            fields[: Field.REPLY_START] = at, position, len(dialogue), 0, len(condition)
            fields[[Field.MAX_DIALOGUE, Field.MAX_CONDITION]] = longest, len(condition)
            rows += dialogue if fed else condition + dialogue
        tokens, states = np.array(rows, np.int32), None
        for part in parts[:-1]:
            states = part.forward(sequences, tokens, states)
        for row, outputs in parts[-1].predict(sequences, tokens, states).items():
            logits[live[row]].append(torch.from_numpy(outputs["output"]))
    return torch.cat([row for rows in logits for row in rows])
