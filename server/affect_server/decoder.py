"""A cached decoder in Triton, with the engine that drives it."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

from affect_server import telemetry
from affect_server.engine import Engine
from affect_server.pinned import PinnedModel
from affect_server.prompt import Column, Prompt, PromptEncoder
from affect_server.reply import Reply, Request, Sampling
from affect_server.repository import PARTS, Repository
from affect_server.routing import Version, Versions
from affect_server.scheduler import Scheduler
from affect_server.step import Field, Knob, Result, Step, read_results
from affect_server.triton import Triton

# A step that does nothing. It lets idle slots expire, and tells how many are held.
IDLE = {"sequences": np.zeros((1, len(Field)), np.int64), "tokens": np.zeros((0, len(Column)), np.int32)}


class PinnedDecoder(PinnedModel):
    encoder: PromptEncoder
    _end_tokens: frozenset[int]

    def __init__(
        self,
        repository: Repository,
        triton: Triton,
        unit: str,
        versions: Versions,
        entry: Version,
        scheduler: Scheduler,
    ) -> None:
        """`entry` is the model that takes a step."""
        super().__init__(repository, triton, unit, versions)
        self.engine = Engine(scheduler, self)
        self._entry = entry
        self._batch_size = telemetry.BATCH_SIZE.labels(*self.labels)

    def start(self, request: Request) -> Reply:
        return Reply(request, self.encoder.tokenizer, self._end_tokens)

    async def log_probability(self, prompt: Prompt, tokens: Sequence[int]) -> float:
        reply = self.start(Request(prompt, Sampling(seed=0, max_tokens=len(tokens) + 1, temperature=0), scoring=True))
        reply.tokens += tokens
        await self.engine.complete(reply)
        return reply.log_probability

    async def infer(self, step: Step) -> list[Result]:
        if size := np.count_nonzero(step.sequences[:, Field.TOKEN_COUNT]):
            self._batch_size.observe(size)
        result = await self._work(self._entry, vars(step))
        return read_results(result.as_numpy("next_sequences"), result.as_numpy("next_tokens"))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.engine.run())
            await super().run()

    async def drain(self) -> None:
        await self.engine.close()
        for model, number in self.versions.items():
            telemetry.CACHE_SLOTS.remove(model, number)

    async def _ping(self, version: Version) -> None:
        arrays: dict[str, Any] = dict(IDLE)
        if version.model in PARTS[1:]:
            arrays["states"] = np.zeros((0, 1), np.float32)
        if version.model not in PARTS[:-1]:
            arrays["sampling"] = np.zeros((1, len(Knob)))
        [held] = (await self._triton.infer(version, arrays)).as_numpy("held_slots")
        telemetry.CACHE_SLOTS.labels(*version).set(held)
