"""Measures the ranges that int8 has to cover, on sample dialogues."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from affect_training.eccrg import Eccrg
from affect_training.examples import Example, batch_of

# Other text goes a little further than the samples. What is past the reach is clipped, which does little harm.
PEAK_MARGIN = 1.1
LEAST_DEVIATIONS = 5


@dataclass(frozen=True)
class Spread:
    """For each dimension, its mean and how far from that it goes."""

    mean: Tensor
    reach: Tensor


def measure_spreads(model: Eccrg, examples: Sequence[Example]) -> dict[nn.Module, Spread]:
    """The spread of each LayerNorm's output before its gain, and of each attention's queries, keys and values."""
    seen: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def watch(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        rows = functional.layer_norm(inputs[0], [model.size]) if isinstance(module, nn.LayerNorm) else output
        if len(rows):
            count = rows.new_full(rows.shape[1:], len(rows))
            seen[module].append(torch.stack([count, rows.sum(0), rows.square().sum(0), rows.amin(0), rows.amax(0)]))

    watched: list[Any] = [module for module in model.modules() if isinstance(module, nn.LayerNorm)]
    watched += [model.ecc.qkv, *(block.attn.c_attn for block in (*model.lm_a, *model.lm_b))]
    hooks = [module.register_forward_hook(watch) for module in watched]
    longest = max(examples, key=lambda example: len(example.prompt.context))  # alone, or all would be padded to it
    for batch in ([longest], [example for example in examples if example is not longest]):
        model(batch_of(batch, torch.device("cpu")))
    for hook in hooks:
        hook.remove()
    return {module: _spread(*torch.stack(figures, 1)) for module, figures in seen.items()}


def _spread(counts: Tensor, sums: Tensor, squares: Tensor, lows: Tensor, highs: Tensor) -> Spread:
    mean = sums.sum(0) / counts.sum(0)
    deviation = (squares.sum(0) / counts.sum(0) - mean.square()).clamp(min=1e-8).sqrt()
    peak = torch.maximum(highs.amax(0) - mean, mean - lows.amin(0))
    return Spread(mean, torch.maximum(PEAK_MARGIN * peak, LEAST_DEVIATIONS * deviation))
