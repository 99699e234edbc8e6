"""What it takes to have the service at all: export, start-up, indexing and memory. It works in a new repository."""

import asyncio
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from affect_loadtest.bench.jobs import Job, Play, Service
from affect_loadtest.drills.rig import Rig, more_replies
from affect_loadtest.drills.swaps import Swapper
from affect_loadtest.local import local_service
from affect_loadtest.prompts import sentence
from affect_server.flags import environment_without_flags
from affect_server.repository import Repository

REPLY_COUNT = 10_000


def measure_footprint(batches: Sequence[Sequence[Job]], rng: random.Random, limits: Sequence[str]) -> dict[str, float]:
    figures: dict[str, float] = {}

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        figures[f"{name}, s"] = time.perf_counter() - started

    with tempfile.TemporaryDirectory(prefix="affectserve-bench-") as folder:
        root, replies = Path(folder) / "repository", Path(folder) / "replies.txt"
        with timed("export of all shipped weights"):
            _run("export", f"--repository={root}")
        with local_service(root, *limits) as service:
            figures["first start after it, s"] = service.start_s
        with local_service(root, *limits) as service:
            figures["a later start, s"] = service.start_s
            figures |= asyncio.run(_memory(Rig(service, Repository(root), rng, 1), batches))
        replies.write_text("".join(f"{sentence(rng)} That makes {at}.\n" for at in range(REPLY_COUNT)))
        with timed(f"index of {REPLY_COUNT:,} replies"):
            _run("index", str(replies), f"--repository={root}")
    return figures


def _run(*arguments: str) -> None:
    command = [sys.executable, "-m", "affect_server", *arguments]
    subprocess.run(command, env=environment_without_flags(), stdout=sys.stderr, check=True)


async def _memory(rig: Rig, batches: Sequence[Sequence[Job]]) -> dict[str, float]:
    async def work() -> None:
        async with rig.client() as client:
            await asyncio.gather(*(client.retrieve(sentence(rig.rng), polarity="negative") for _ in range(8)))
            for jobs in batches:
                await Service(client).play(Play(jobs))

    async def swap() -> None:
        swapper = Swapper(rig)
        async with rig.load(rig.calls(32), 32) as done:
            await swapper.change(swapper.load_all_parts)
            await more_replies(done, 64)

    return {
        "peak summed PSS, GB": await _peak(rig, work),
        "the same in a swap of all ECCRG, GB": await _peak(rig, swap),
    }


async def _peak(rig: Rig, work: Callable[[], Awaitable[None]]) -> float:
    task, peak = asyncio.ensure_future(work()), 0
    while not task.done():
        await asyncio.wait([task], timeout=0.2)
        peak = max(peak, rig.service.pss_bytes())
    await task
    return peak / 1e9
