"""Runs a version of a model that has no cache: for Triton, for the parity gate and for indexing."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.session import open_session
from affect_server.repository import StatelessManifest

RUN_TOKENS = 2048  # in one run, padding included: this bounds memory, and the activations stay in the cache


class StatelessModel:
    def __init__(self, folder: Path, thread_count: int = 0) -> None:
        self.manifest = StatelessManifest.load(folder)
        self._run: Callable[[NDArray[np.int32]], NDArray[np.float32]]
        if self.manifest.format == "onnx":
            session = open_session(folder / "model.onnx", thread_count)
            self._run = lambda tokens: session.run(None, {"tokens": tokens})[0]
        else:
            import torch

            if thread_count:
                torch.set_num_threads(thread_count)
            module = torch.jit.load(folder / "model.pt")
            self._run = torch.inference_mode()(lambda tokens: module(torch.from_numpy(tokens)).numpy())

    def run(self, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        """An output for each row. Texts run with others of like length; a matcher's rows are all of one size."""
        if tokens.ndim > 2:
            size = RUN_TOKENS // tokens[0].size
            return np.concatenate([self._run(tokens[at : at + size].copy()) for at in range(0, len(tokens), size)])
        lengths = (tokens >= 0).sum(1)
        order, outputs, done = (-lengths).argsort(kind="stable"), [], 0
        while done < len(order):
            longest = max(lengths[order[done]], 1)
            rows = order[done : done + max(RUN_TOKENS // longest, 1)]
            outputs.append(self._run(tokens[rows, :longest]))
            done += len(rows)
        return np.concatenate(outputs)[order.argsort()]
