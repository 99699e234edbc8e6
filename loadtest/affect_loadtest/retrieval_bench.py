"""One client's waits for `Retrieve`, `Rewrite` and `Classify`."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable

from affect.v1 import affect_service_pb2 as pb
from affect_loadtest.prompts import sentence
from affect_server.client import AsyncClient, Polarity


async def time_retrieval(client: AsyncClient, rng: random.Random, count: int) -> dict[str, float]:
    """Median ms over `count` new prompts, after one to warm up. A rewrite asks for a polarity that its text lacks."""
    times: dict[str, list[float]] = defaultdict(list)

    async def timed(name: str, call: Awaitable[object]) -> None:
        started = time.perf_counter()
        await call
        times[name].append(1000 * (time.perf_counter() - started))

    for _ in range(1 + count):
        await timed("Retrieve", client.retrieve(sentence(rng)))
        await timed("Classify", client.classify(sentence(rng)))
        context = sentence(rng)
        target = _other(rng, (await client.retrieve(context)).polarity)
        await timed("Retrieve with a rewrite", client.retrieve(context, polarity=target))
        text = sentence(rng)
        target = _other(rng, (await client.classify(text)).results[0].polarity)
        await timed("Rewrite", client.rewrite(text, target))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def _other(rng: random.Random, polarity: int) -> Polarity:
    others: dict[int, Polarity] = {pb.POLARITY_POSITIVE: "positive", pb.POLARITY_NEGATIVE: "negative"}
    return rng.choice([name for value, name in others.items() if value != polarity])
