"""Batches whose members are of like length, which wastes little on padding."""

import random
from collections.abc import Callable, Sequence, Sized

import torch
from torch import Tensor, nn
from tqdm import tqdm

from affect_server.rdr.inputs import Tokens, padded
from affect_training.loop import DEVICE, autocast


def length_batches[T](
    items: Sequence[T], length: Callable[[T], int], size: int, steps: int, seed: int
) -> list[list[T]]:
    """`steps` shuffled batches to train on."""
    rng = random.Random(seed)
    batches: list[list[T]] = []
    while len(batches) < steps:
        shuffled = rng.sample(items, len(items))
        for start in range(0, len(shuffled), 32 * size):
            pool = sorted(shuffled[start : start + 32 * size], key=length)
            chunks = [pool[at : at + size] for at in range(0, len(pool), size)]
            batches += rng.sample(chunks, len(chunks))
    return batches[:steps]


def run_batches[S: Sized](
    run: Callable[[list[S]], Tensor], items: Sequence[S], size: int, task: str | None = None
) -> Tensor:
    """The outputs in the order of `items`. A long `task` shows its progress."""
    order = torch.tensor([len(item) for item in items]).argsort(stable=True)
    batches = tqdm(order.split(size), task, disable=task is None, mininterval=5, delay=5)
    with autocast():
        outputs = [run([items[at] for at in batch]) for batch in batches]
    return torch.cat(outputs).float()[order.argsort()]


def run_rows(model: nn.Module, rows: Sequence[Tokens], size: int, task: str | None = None) -> Tensor:
    """`run_batches` for an encoder of the retrieval flow."""
    return run_batches(lambda batch: model(torch.from_numpy(padded(batch)).to(DEVICE)), rows, size, task)
