"""Checks ECCRG on a GPU: its logits against PyTorch's, its sampling against the CPU's, and its speed.

affectserve bench-gpu --random-weights
"""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from affect_export.export import SHIPPED, ExportSettings, export
from affect_loadtest.bench.command import BenchSettings, Workload, bench
from affect_loadtest.bench.random_weights import SHAPE, write_random_checkpoint
from affect_loadtest.local import local_service
from affect_loadtest.prompts import sentence
from affect_server.backend.cuda import find_gpu
from affect_server.backend.sampling import Draw, sample, sample_together
from affect_server.client import Client
from affect_server.errors import AffectError
from affect_server.flags import flag

DRAWS = 512
MAX_DIFFERENT = 2  # rounding may tip a token at the very edge of the nucleus
REPLIES = 64
LEAST_SAME_SHARE = 0.8  # fp16's rounding depends on the batch; a fault would leave next to none the same


@dataclass(frozen=True, kw_only=True)
class GpuBenchSettings(Workload):
    checkpoint: Path | None = flag("an ECCRG checkpoint (default: the shipped one)", None)
    random_weights: bool = flag("use the shipped shape with random weights, which needs no download", False)
    concurrency: tuple[int, ...] = flag("numbers of replies to write at once", (1, 32, 256), low=1)


def bench_gpu(settings: GpuBenchSettings) -> None:
    if settings.checkpoint and settings.random_weights:
        raise AffectError("give --checkpoint or --random-weights, not both")
    cupy = find_gpu(0)
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    print(f"{count_same_draws(cupy, SHAPE['vocab_size'])} of {DRAWS} draws are the CPU's", flush=True)
    with tempfile.TemporaryDirectory(prefix="affectserve-gpu-") as name:
        folder, most = Path(name), max(settings.concurrency)
        source = write_random_checkpoint(folder) if settings.random_weights else settings.checkpoint
        export(ExportSettings(checkpoint=source or SHIPPED / "eccrg", repository=folder / "models", device="gpu"))
        limits = f"--max-running={most}", f"--max-prefill-tokens={2 * most * settings.prompt_tokens}"
        flags = "--flows=generate", "--no-screen", *limits
        with local_service(folder / "models", *flags) as service:
            print(f"{count_same_replies(service.address)} of {REPLIES} replies are the same alone and together")
        own: dict[str, Any] = {name: getattr(settings, name) for name in Workload.__dataclass_fields__}
        bench(
            BenchSettings(parts=("top-p", "greedy"), peers=("transformers-gpu",), repository=folder / "models", **own),
            flags,
        )


def count_same_draws(xp: Any, vocabulary_size: int) -> int:
    """Over all kinds of sampling. Raises `AffectError` if too many differ."""
    rng = random.Random(0)
    logits = np.random.default_rng(0).normal(0, 3, (DRAWS, vocabulary_size)).astype(np.float32)
    choices = (0, 0.7, 1.5), (0.3, 0.9, 1), (0, 0, 1, 40), (1, 1, 1.3)
    draws = [
        Draw([rng.choice(own) for own in choices], seed, leaders[: seed % 3], leaders[seed % 5 : 4])
        for seed, leaders in enumerate((-logits).argpartition(range(4))[:, :4].tolist())
    ]
    together = sample_together(xp, xp.array(logits), draws)
    same = sum(token == sample(row, draw) for token, row, draw in zip(together, logits, draws, strict=True))
    if same < DRAWS - MAX_DIFFERENT:
        raise AffectError(f"only {same} of {DRAWS} draws on the GPU are the CPU's")
    return same


def count_same_replies(address: str) -> int:
    """Alone, a reply's states go between the parts by the host, and together on the GPU. Raises as above."""
    rng = random.Random(0)
    contexts = [sentence(rng) for _ in range(REPLIES)]
    with Client(address) as client, ThreadPoolExecutor(REPLIES) as pool:

        def write(seed: int) -> str:
            return client.generate(contexts[seed], emotion="joy", seed=seed, min_tokens=3, max_tokens=3).text

        together = list(pool.map(write, range(REPLIES)))
        same = sum(text == write(seed) for seed, text in enumerate(together))
    if same < LEAST_SAME_SHARE * REPLIES:
        raise AffectError(f"only {same} of {REPLIES} replies are the same alone and together")
    return same
