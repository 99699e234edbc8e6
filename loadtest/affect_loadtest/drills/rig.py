"""What the drills share: their service, a steady load, a watch on health, and the form of a finding."""

import asyncio
import contextlib
import itertools
import math
import random
import time
import typing
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from affect_loadtest.driver import Call, Outcome, drive, make
from affect_loadtest.local import LocalService
from affect_loadtest.prompts import sentence
from affect_server.access import Access
from affect_server.client import AsyncClient, Emotion, Options
from affect_server.errors import AffectError
from affect_server.repository import Repository

STREAMS = 16
PATIENCE_S = 120


@dataclass(frozen=True)
class Finding:
    name: str
    value: float
    bound: str = ""
    passed: bool = True


def at_most(name: str, value: float, limit: float) -> Finding:
    return Finding(name, value, f"at most {limit:g}", bool(value <= limit))


def at_least(name: str, value: float, limit: float) -> Finding:
    return Finding(name, value, f"at least {limit:g}", bool(value >= limit))


@dataclass(frozen=True)
class Rig:
    service: LocalService
    repository: Repository
    rng: random.Random
    scale: float

    def scaled(self, count: int) -> int:
        return math.ceil(count * self.scale)

    def client(self, timeout_s: float = PATIENCE_S) -> AsyncClient:
        """It never retries, which would hide a failure."""
        return AsyncClient(self.service.address, timeout_s, retry=False)

    def channel(self) -> grpc.aio.Channel:
        channel: grpc.aio.Channel = Access().channel(grpc.aio, self.service.address, retry=False)
        return channel

    def calls(self, count: int, stream: bool = True) -> list[Call]:
        """Seeded, and of 24 tokens each."""
        fixed = Options(min_tokens=24, max_tokens=24)
        return [
            Call(
                [sentence(self.rng)], fixed | {"seed": at, "emotion": self.rng.choice(typing.get_args(Emotion))}, stream
            )
            for at in range(count)
        ]

    async def texts(self, calls: Sequence[Call]) -> list[str]:
        """The replies when nothing disturbs them."""
        async with self.client() as client:
            outcomes = await drive(client, calls, len(calls))
        if failed := [outcome for outcome in outcomes if outcome.status != grpc.StatusCode.OK]:
            raise AffectError(f"a call failed before the drill began: {failed[0].details}")
        return [outcome.response.text for outcome in outcomes]

    @contextlib.asynccontextmanager
    async def load(self, calls: Sequence[Call], concurrency: int = STREAMS) -> AsyncIterator[list[tuple[int, Outcome]]]:
        """Make the calls over and over during the block. The list grows by each one's index and outcome."""
        done: list[tuple[int, Outcome]] = []
        queue, running = itertools.cycle(enumerate(calls)), True

        async def work(client: AsyncClient) -> None:
            while running:
                at, call = next(queue)
                done.append((at, await make(client, call)))

        async with self.client() as client:
            workers = asyncio.gather(*(work(client) for _ in range(concurrency)))
            try:
                yield done
            finally:
                running = False
                await workers

    @contextlib.asynccontextmanager
    async def health(self) -> AsyncIterator[list[tuple[float, bool]]]:
        """Each status and when it came."""
        seen: list[tuple[float, bool]] = []

        async def watch(channel: grpc.aio.Channel) -> None:
            stub: typing.Any = health_pb2_grpc.HealthStub(channel)
            async for response in stub.Watch(health_pb2.HealthCheckRequest()):
                seen.append((time.monotonic(), response.status == health_pb2.HealthCheckResponse.SERVING))

        async with self.channel() as channel:
            watching = asyncio.create_task(watch(channel))
            try:
                await until(lambda: bool(seen), "health to answer")
                yield seen
            finally:
                watching.cancel()


async def until(condition: Callable[[], bool], what: str, timeout_s: float = PATIENCE_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise AffectError(f"waited {timeout_s} s for {what}")
        await asyncio.sleep(0.02)


async def more_replies(done: Sequence[object], count: int = STREAMS) -> None:
    goal = len(done) + count
    await until(lambda: len(done) >= goal, "replies")


def failures(done: Sequence[tuple[int, Outcome]]) -> int:
    return sum(outcome.status != grpc.StatusCode.OK for _, outcome in done)
