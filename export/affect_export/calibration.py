"""Measures the ranges that int8 has to cover, on sample dialogues."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Other text goes a little further than the samples. What is past the reach is clipped, which does little harm.
PEAK_MARGIN = 1.1
LEAST_DEVIATIONS = 5


@dataclass(frozen=True)
class Spread:
    """For each dimension, its mean and how far from that it goes."""

    mean: Tensor
    reach: Tensor


@contextlib.contextmanager
def watching(model: nn.Module, layers: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Spread]]:
    """Run the model in the block. The dictionary then has the spread of each LayerNorm's output before its gain, and
    of the output of each of `layers`.
    """
    seen: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def watch(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        rows = functional.layer_norm(inputs[0], output.shape[-1:]) if isinstance(module, nn.LayerNorm) else output
        if len(rows := rows.flatten(0, -2)):
            count = rows.new_full(rows.shape[1:], len(rows))
            seen[module].append(torch.stack([count, rows.sum(0), rows.square().sum(0), rows.amin(0), rows.amax(0)]))

    watched: list[Any] = [*(module for module in model.modules() if isinstance(module, nn.LayerNorm)), *layers]
    hooks = [module.register_forward_hook(watch) for module in watched]
    spreads: dict[nn.Module, Spread] = {}
    yield spreads
    for hook in hooks:
        hook.remove()
    spreads |= {module: _spread(*torch.stack(figures, 1)) for module, figures in seen.items()}


def _spread(counts: Tensor, sums: Tensor, squares: Tensor, lows: Tensor, highs: Tensor) -> Spread:
    mean = sums.sum(0) / counts.sum(0)
    deviation = (squares.sum(0) / counts.sum(0) - mean.square()).clamp(min=1e-8).sqrt()
    peak = torch.maximum(highs.amax(0) - mean, mean - lows.amin(0))
    return Spread(mean, torch.maximum(PEAK_MARGIN * peak, LEAST_DEVIATIONS * deviation))
