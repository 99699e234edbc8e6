"""Replies to write, and the two kinds of system that write them: the service, and a peer in a process of its own."""

import asyncio
import math
import multiprocessing
import random
import time
import typing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Protocol

import grpc

from affect_loadtest.prompts import text_of_length
from affect_server.client import AsyncClient, Emotion
from affect_server.errors import AffectError
from affect_server.prompt import PromptEncoder
from affect_server.reply import Sampling

OURS = "affectserve"
SETTLE_S = 0.1  # lets the last system's threads stop spinning


class Job(NamedTuple):
    text: str
    tokens: list[int]  # the same, as the model reads it
    emotion: Emotion
    output_tokens: int
    at_s: float

    @classmethod
    def draw(
        cls, rng: random.Random, encoder: PromptEncoder, prompt_tokens: int, output_tokens: int, at_s: float = 0.0
    ) -> Job:
        text = text_of_length(rng, encoder.tokenizer, prompt_tokens - 2)  # two open the dialogue and end the turn
        tokens = list(encoder.join([encoder.encode(text)]))
        return cls(text, tokens, rng.choice(typing.get_args(Emotion)), output_tokens, at_s)

    def check(self, output_tokens: int) -> None:
        if output_tokens != self.output_tokens:
            raise AffectError(f"a reply has {output_tokens} tokens instead of {self.output_tokens}")


class Play(NamedTuple):
    jobs: Sequence[Job]  # in order of arrival
    temperature: float = Sampling.temperature
    give_up_s: float = math.inf  # a job that has waited this long ends the play, since the system is not keeping up


class System(Protocol):
    async def play(self, play: Play) -> list[float]:
        """Each job's seconds from when it was due until it was done. Infinite if the play ended first."""


class Service:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def play(self, play: Play) -> list[float]:
        await asyncio.sleep(SETTLE_S)
        started, waits = time.perf_counter(), [math.inf] * len(play.jobs)

        async def call(at: int, job: Job) -> None:
            await asyncio.sleep(started + job.at_s - time.perf_counter())
            async with asyncio.timeout(play.give_up_s if play.give_up_s < math.inf else None):
                response = await self._client.generate(
                    job.text,
                    emotion=job.emotion,
                    temperature=play.temperature,
                    min_tokens=job.output_tokens,
                    max_tokens=job.output_tokens,
                )
            waits[at] = time.perf_counter() - started - job.at_s
            job.check(response.output_token_count)
            if response.prompt_token_count != len(job.tokens):
                raise AffectError(f"a call read {response.prompt_token_count} tokens instead of {len(job.tokens)}")

        try:
            async with asyncio.TaskGroup() as calls:
                for at, job in enumerate(play.jobs):
                    calls.create_task(call(at, job))
        except* TimeoutError:
            pass
        except* (AffectError, grpc.aio.AioRpcError) as errors:
            raise AffectError(f"a call failed: {errors.exceptions[0]}") from None
        return waits


class Apart:
    """An object in a process of its own, so that no library's threads or affinity touch another's.

    It does its own timing, so the trip there costs it nothing.
    """

    held: Any = None

    def __init__(self, kind: Callable[..., object], *arguments: object) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pool.submit(Apart._hold, kind, arguments).result()

    async def play(self, play: object) -> Any:
        await asyncio.sleep(SETTLE_S)
        return await asyncio.wrap_future(self._pool.submit(Apart._play, play))

    def close(self) -> None:
        self._pool.shutdown()

    @staticmethod
    def _hold(kind: Callable[..., object], arguments: tuple[object, ...]) -> None:
        Apart.held = kind(*arguments)

    @staticmethod
    def _play(play: object) -> Any:
        return Apart.held.play(play)
