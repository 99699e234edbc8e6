"""Times `Retrieve`, `Rewrite` and `Classify`, for clients that each wait for one answer before the next call."""

import asyncio
import math
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from affect.v1 import affect_service_pb2 as pb
from affect_loadtest.bench.jobs import OURS, SETTLE_S, Apart
from affect_loadtest.prompts import sentence
from affect_server.client import AsyncClient, Polarity

EAGER = "eager PyTorch"
KINDS = ("Retrieve", "Retrieve with a rewrite", "Rewrite", "Classify")
SLOWER = 5  # a rewrite takes eager PyTorch seconds, so those kinds get fewer rounds and calls


class Call(NamedTuple):
    method: str
    text: str
    options: dict[str, Any]


class Round(NamedTuple):
    calls: Sequence[Call]
    clients: int

    async def run(self, client: Any) -> float:
        """Milliseconds for each call: the round's time over their number."""
        calls, started = iter(self.calls), time.perf_counter()

        async def work() -> None:
            for method, text, options in calls:
                await getattr(client, method)(text, **options)

        await asyncio.gather(*(work() for _ in range(self.clients)))
        return 1000 * (time.perf_counter() - started) / len(self.calls)


async def time_calls(
    client: AsyncClient, eager: Apart, rng: random.Random, kind: str, clients: int, count: int, rounds: int
) -> dict[str, float]:
    """Each system's median over the rounds. In a round, both get the same new calls, in turn."""
    times: dict[str, list[float]] = {OURS: [], EAGER: []}
    count = max(count, clients)
    count, rounds = (count, math.ceil(rounds / SLOWER)) if "ewrite" in kind else (SLOWER // 2 * count, rounds)
    for size in tqdm([2] + [count] * rounds, desc=f"{kind}, {clients} at once", leave=False, disable=None):
        work = Round([await _draw(client, rng, kind) for _ in range(size)], clients)
        await asyncio.sleep(SETTLE_S)
        times[OURS].append(await work.run(client))
        times[EAGER].append(await eager.play(work))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


async def _draw(client: AsyncClient, rng: random.Random, kind: str) -> Call:
    """A rewrite asks for a polarity that its text lacks."""
    text = sentence(rng)
    match kind:
        case "Retrieve with a rewrite":
            return Call("retrieve", text, {"polarity": _other(rng, (await client.retrieve(text)).polarity)})
        case "Rewrite":
            return Call("rewrite", text, {"polarity": _other(rng, (await client.classify(text)).results[0].polarity)})
    return Call(kind.lower(), text, {})


def _other(rng: random.Random, polarity: int) -> Polarity:
    others: dict[int, Polarity] = {pb.POLARITY_POSITIVE: "positive", pb.POLARITY_NEGATIVE: "negative"}
    return rng.choice([name for value, name in others.items() if value != polarity])
