"""Runs an encoder over many rows, in batches of like length."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from affect_server.rdr.inputs import Tokens, padded
from affect_training.loop import DEVICE, autocast


def run_rows(model: nn.Module, rows: Sequence[Tokens], batch_size: int, task: str | None = None) -> Tensor:
    """The outputs in the order of `rows`. A long `task` shows its progress."""
    order = torch.tensor([len(row) for row in rows]).argsort(stable=True)
    batches = tqdm(order.split(batch_size), task, disable=task is None, mininterval=5, delay=5)
    with autocast():
        outputs = [model(torch.from_numpy(padded([rows[at] for at in batch])).to(DEVICE)) for batch in batches]
    return torch.cat(outputs).float()[order.argsort()]
