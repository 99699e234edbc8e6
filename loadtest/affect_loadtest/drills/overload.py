"""Waves of `Generate` at four times what the service can do, with `Classify` and `Retrieve` asking beside them."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import grpc
import numpy as np

from affect_loadtest.drills.rig import Finding, Rig, at_least, at_most, more_replies
from affect_loadtest.driver import Outcome, make
from affect_loadtest.prompts import sentence
from affect_server.tasks import together

WAVES, WAVE_S, FACTOR = 3, 30, 4
DEADLINE_S = 5
PEAK_REPLIES = 256
ASIDE_EVERY_S, ASIDE_LIMIT_MS = 0.5, 500
Code = grpc.StatusCode


class Wave(NamedTuple):
    outcomes: list[Outcome]
    offered: float  # both a second
    goodput: float


async def run(rig: Rig) -> list[Finding]:
    waits_ms: dict[str, list[float]] = {"Classify": [], "Retrieve": []}

    async def beside(name: str, call: Callable[[str], Awaitable[object]]) -> None:
        while True:
            started = time.perf_counter()
            try:
                await call(sentence(rig.rng))
                waits_ms[name].append(1000 * (time.perf_counter() - started))
            except grpc.aio.AioRpcError:
                waits_ms[name].append(1000 * DEADLINE_S)
            await asyncio.sleep(ASIDE_EVERY_S)

    async with rig.client(DEADLINE_S) as other:
        asking = asyncio.create_task(together([beside("Classify", other.classify), beside("Retrieve", other.retrieve)]))
        peak = max([await _capacity(rig, concurrency) for concurrency in (32, 64)])
        waves = [await _wave(rig, FACTOR * peak) for _ in range(WAVES)]
        asking.cancel()
        await asyncio.wait([asking])
    outcomes = [outcome for wave in waves for outcome in wave.outcomes]
    counts = Counter(outcome.status for outcome in outcomes)
    refusals_ms = [1000 * each.total_s for each in outcomes if each.status == Code.RESOURCE_EXHAUSTED]
    known = Code.OK, Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED
    return [
        Finding("peak, replies a second", round(peak, 1)),
        Finding("calls", len(outcomes)),
        at_least(
            "offered rate of the slowest wave, as a multiple of it",
            round(min(each.offered for each in waves) / peak, 2),
            0.95 * FACTOR,
        ),
        Finding("calls that ended OK", counts[Code.OK]),
        at_least("calls that were refused", counts[Code.RESOURCE_EXHAUSTED], 1),
        at_most("calls that ran out of time", counts[Code.DEADLINE_EXCEEDED], len(outcomes) // 100),
        at_most("calls that ended otherwise", sum(each.status not in known for each in outcomes), 0),
        at_most("p99 of refusals, ms", _p99(refusals_ms), 50),
        at_least(
            "goodput of the worst wave, as a share of the peak",
            round(min(each.goodput for each in waves) / peak, 3),
            0.9,
        ),
        *(at_most(f"p99 of {name} meanwhile, ms", _p99(each), ASIDE_LIMIT_MS) for name, each in waits_ms.items()),
    ]


async def _capacity(rig: Rig, concurrency: int) -> float:
    """Replies a second, with callers who wait their turn."""
    started = time.perf_counter()
    async with rig.load(rig.calls(PEAK_REPLIES, stream=False), concurrency) as done:
        await more_replies(done, rig.scaled(PEAK_REPLIES))
    return len(done) / (time.perf_counter() - started)


async def _wave(rig: Rig, rate: float) -> Wave:
    """Random arrivals. Goodput counts replies within their deadline, over the time until the last call has ended."""
    async with rig.client(DEADLINE_S) as client:
        await client.classify("a")  # connects
        calls, tasks = rig.calls(round(rate * WAVE_S * rig.scale), stream=False), []
        started = time.perf_counter()
        for call, due_s in zip(calls, sorted(rig.rng.uniform(0, len(calls) / rate) for _ in calls), strict=True):
            await asyncio.sleep(started + due_s - time.perf_counter())
            tasks.append(asyncio.create_task(make(client, call)))
        offered = len(calls) / (time.perf_counter() - started)
        outcomes = await asyncio.gather(*tasks)
    goodput = sum(each.status == Code.OK for each in outcomes) / (time.perf_counter() - started)
    await asyncio.sleep(1)
    return Wave(outcomes, offered, goodput)


def _p99(values: list[float]) -> float:
    return round(float(np.percentile(values or [0], 99)), 1)
