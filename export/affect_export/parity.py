"""The parity gate: the exported parts, run step by step through the serving code, against one PyTorch pass."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from affect_export.layers import Precision
from affect_server.backend.part import Part, PartSettings
from affect_server.errors import AffectError
from affect_server.step import Field
from affect_training.examples import Example, targets_of

LIMITS = {
    "fp32": {"max_log_probability_error": 1e-3},
    "fp16": {"kl": 0.001, "perplexity_change": 0.005},
    "int8": {"kl": 0.02, "perplexity_change": 0.03},
}
BATCH_SIZE = 16
STRIDES = 1, 1, 3  # tokens that successive steps feed


class Target(NamedTuple):
    """What a decoder is exported for."""

    precision: Precision
    gpu: int | None = None


def check_parity(
    model: Callable[[Sequence[Example]], Tensor],
    folders: Sequence[Path],
    target: Target,
    examples: Sequence[Example],
    separator: int,
) -> dict[str, float]:
    """The figures over the replies' tokens. Raises `AffectError` if one is past its limit."""
    errors, divergences, changes = [], [], []
    room = 2**34 if target.gpu is None else 2**30  # a GPU's memory is taken whether or not it is used
    parts = [Part(folder, PartSettings(cache_bytes=room, gpu=target.gpu)) for folder in folders]
    ordered = sorted(examples, key=lambda example: len(example.prompt.context))
    for start in range(0, len(ordered), BATCH_SIZE):
        batch = ordered[start : start + BATCH_SIZE]
        expected = model(batch).log_softmax(-1)
        actual = _cached_logits(parts, batch).log_softmax(-1)
        gap = expected - actual
        errors.append(gap.abs().amax(1))
        divergences.append((expected.exp() * gap).sum(1))
        changes.append(gap.gather(1, targets_of(batch, separator)[:, None]))
    figures = {
        "max_log_probability_error": torch.cat(errors).max().item(),
        "kl": torch.cat(divergences).mean().item(),
        "perplexity_change": torch.cat(changes).mean().expm1().item(),
    }
    return enforce(figures, LIMITS[target.precision], target.precision) | {"token_count": len(torch.cat(errors))}


def enforce(figures: dict[str, float], limits: dict[str, float], precision: Precision) -> dict[str, float]:
    """The figures that have limits. Raises `AffectError` if one is past its limit."""
    for name, limit in limits.items():
        if not abs(figures[name]) <= limit:
            raise AffectError(
                f"the {precision} export fails the parity gate: {name} is {figures[name]:.4g}; the limit is {limit}"
            )
    return {name: figures[name] for name in limits}


def _cached_logits(parts: Sequence[Part], examples: Sequence[Example]) -> Tensor:
    """Prefill, then feed the true replies, at times with drafts. Rows are in the order of a full pass.

    At first, neighbours take turns, so that a step which spoils an idle slot shows.
    """
    logits: list[list[Tensor]] = [[] for _ in examples]
    marks = itertools.pairwise(itertools.accumulate(itertools.cycle(STRIDES), initial=0))
    for before, fed in itertools.chain([(-1, 0)], marks):
        if not (live := [at for at, example in enumerate(examples) if before < len(example.reply)]):
            break
        for group in filter(None, (live[::2], live[1::2]) if 0 < fed <= sum(STRIDES) else (live,)):
            for at, own in _step(parts, examples, group, before, fed).items():
                logits[at].append(own)
    return torch.cat([row for rows in logits for row in rows])


def _step(
    parts: Sequence[Part], examples: Sequence[Example], live: list[int], before: int, fed: int
) -> dict[int, Tensor]:
    """The logits of the `live` examples, whose replies go from `before` tokens to `fed`."""
    longest = max(len(example.prompt.context) + len(example.reply) for example in examples)
    sequences, rows = np.zeros((len(live), len(Field)), np.int64), []
    for fields, at in zip(sequences, live, strict=True):
        prompt = examples[at].prompt
        position = len(prompt.context) + before if fed else 0
        condition, dialogue = prompt.condition_rows(), prompt.dialogue_rows(examples[at].reply[:fed], position)
        fields[: Field.REPLY_START] = at, position, len(dialogue), len(dialogue) - 1 if fed else 0, len(condition)
        fields[[Field.MAX_DIALOGUE, Field.MAX_CONDITION]] = longest, len(condition)
        rows += dialogue if fed else condition + dialogue
    tokens, states = np.array(rows, np.int32), None
    for part in parts[:-1]:
        states = part.forward(sequences, tokens, states)
    outputs, predictions = parts[-1].predict(sequences, tokens, states)
    found = torch.from_numpy(parts[-1].runner.to_host(outputs["output"]))
    return {live[row]: found[own.start : own.stop] for row, own in predictions.items()}
