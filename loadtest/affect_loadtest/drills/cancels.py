"""Breaks off calls of every kind, by hanging up and by short deadlines, and looks for leaks."""

import asyncio
import contextlib
import dataclasses
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable
from random import Random

import grpc

from affect_loadtest.drills.rig import Finding, Rig, at_most, until
from affect_loadtest.driver import make
from affect_loadtest.prompts import sentence
from affect_server.client import AsyncClient
from affect_server.errors import AffectError

CANCELS = 5000
CALLERS = 12
DEADLINES_S = (0.001, 0.005, 0.02, 0.06, 0.2)
BROKEN_OFF = (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)
FLAT_MB, FLAT_SHARED_MB = 32, 2
RETRIEVAL_CALLS: tuple[Callable[[AsyncClient, Random], Awaitable[object]], ...] = (
    lambda client, rng: client.rewrite(sentence(rng), "positive"),
    lambda client, rng: client.retrieve(sentence(rng), polarity="negative"),
    lambda client, rng: client.classify([sentence(rng) for _ in range(4)]),
)


async def run(rig: Rig) -> list[Finding]:
    statuses: Counter[grpc.StatusCode] = Counter()
    await _warm_up(rig)
    before = await _at_rest(rig)
    earlier = _broken_off(rig)
    while (left := rig.scaled(CANCELS) - (_broken_off(rig) - earlier)) > 0:  # some end before the service sees them
        await _break_off(rig, sum(statuses[each] for each in BROKEN_OFF) + left, statuses)
    after = await _at_rest(rig)
    expected = (*BROKEN_OFF, grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED)
    return [
        Finding("calls broken off, by the service's count", _broken_off(rig) - earlier),
        at_most("calls that failed otherwise", statuses.total() - sum(statuses[each] for each in expected), 0),
        at_most("cache slots held afterwards", rig.service.metric("cache_slots"), 0),
        at_most("calls under way afterwards", rig.service.metric("calls_under_way"), 0),
        Finding("summed PSS before, MB", round(before[0])),
        at_most("its growth, MB", round(after[0] - before[0], 1), FLAT_MB),
        at_most("growth of shared memory, MB", round(after[1] - before[1], 1), FLAT_SHARED_MB),
    ]


async def _warm_up(rig: Rig) -> None:
    """Until memory moves only by leaks.

    A cache slot takes memory when first used, so the largest batches run first. Memory freed after start-up goes back
    to the system only after thousands of messages, and that drop would hide a leak of its size.
    """
    await rig.texts(rig.calls(32))
    async with rig.client() as client:
        for call in RETRIEVAL_CALLS:
            await asyncio.gather(*(call(client, rig.rng) for _ in range(CALLERS)))
    await _break_off(rig, rig.scaled(CANCELS // 2), Counter())


def _broken_off(rig: Rig) -> int:
    return int(sum(rig.service.metric("calls_total", code=status.name) for status in BROKEN_OFF))


async def _break_off(rig: Rig, count: int, statuses: Counter[grpc.StatusCode]) -> None:
    rng, calls = rig.rng, rig.calls(256)

    async def status_of(call: Awaitable[object]) -> grpc.StatusCode:
        try:
            await call
        except grpc.aio.AioRpcError as error:
            return error.code()
        return grpc.StatusCode.OK

    async def one(client: AsyncClient) -> grpc.StatusCode:
        if (kind := rng.randrange(8)) < len(RETRIEVAL_CALLS):
            return await status_of(RETRIEVAL_CALLS[kind](client, rng))
        call = dataclasses.replace(rng.choice(calls), stream=rng.random() < 0.7, cancel_after=1)
        return (await make(client, call)).status

    async def caller(channel: grpc.aio.Channel) -> None:
        while sum(statuses[each] for each in BROKEN_OFF) < count:
            if statuses.total() > 100 * count + 1000:
                raise AffectError(f"too few calls could be broken off: {statuses}")
            deadline_s, hang_up_s = rng.sample([rng.choice(DEADLINES_S), 60], 2)
            try:
                status = await asyncio.wait_for(one(AsyncClient(channel, deadline_s)), hang_up_s)
            except TimeoutError:
                status = grpc.StatusCode.CANCELLED
            statuses[status] += 1

    async with rig.channel() as channel:
        await asyncio.gather(*(caller(channel) for _ in range(CALLERS)))


async def _at_rest(rig: Rig) -> tuple[float, float]:
    """Megabytes of the service's memory, and of the machine's shared memory."""
    await asyncio.sleep(2)  # for a heartbeat, which reads the caches
    with contextlib.suppress(AffectError):
        await until(lambda: not rig.service.metric("cache_slots"), "the caches to empty", timeout_s=5)
    return rig.service.pss_bytes() / 1e6, shutil.disk_usage("/dev/shm").used / 1e6
