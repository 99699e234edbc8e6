"""A cached decoder, with an engine for each Triton. A reply stays with its cache, unless that Triton is lost."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import numpy as np

from affect_server import telemetry
from affect_server.engine import Engine
from affect_server.errors import ElsewhereError
from affect_server.pinned import PinnedModel
from affect_server.prompt import Column, Prompt, PromptEncoder
from affect_server.replica import Replica
from affect_server.reply import Reply, Request, Sampling
from affect_server.repository import PARTS, Repository
from affect_server.routing import Version, Versions
from affect_server.scheduler import Scheduler
from affect_server.step import Field, Knob, Result, Step, read_results
from affect_server.tasks import together
from affect_server.triton import Triton

# A step that does nothing. It lets idle slots expire, and tells how many are held.
IDLE = {"sequences": np.zeros((1, len(Field)), np.int64), "tokens": np.zeros((0, len(Column)), np.int32)}


class _Stepper:
    """What an engine drives."""

    def __init__(self, replica: Replica, entry: Version, labels: tuple[str, str]) -> None:
        self.recover = replica.recover
        self._replica, self._entry = replica, entry
        self._batch_size = telemetry.BATCH_SIZE.labels(*labels)

    async def infer(self, step: Step) -> list[Result]:
        if size := np.count_nonzero(step.sequences[:, Field.TOKEN_COUNT]):
            self._batch_size.observe(int(size))
        result = await self._replica.work(self._entry, vars(step))
        return read_results(result["next_sequences"], result["next_tokens"])


class PinnedDecoder(PinnedModel):
    encoder: PromptEncoder
    _end_tokens: frozenset[int]

    def __init__(
        self,
        repository: Repository,
        tritons: Sequence[Triton],
        unit: str,
        versions: Versions,
        entry: Version,
        scheduler: Callable[[], Scheduler],
    ) -> None:
        """`entry` is the model that takes a step."""
        super().__init__(repository, tritons, unit, versions)
        self._entry = entry
        self._engines = {each: Engine(scheduler(), _Stepper(each, entry, self.labels)) for each in self.replicas}
        self._held = dict.fromkeys(self.replicas, 0)  # cache slots, as of the last heartbeat
        self._foreign = dict.fromkeys(self.replicas, 0)  # those of other orchestrators

    def start(self, request: Request) -> Reply:
        return Reply(request, self.encoder.tokenizer, self._end_tokens)

    async def generate(self, reply: Reply, only_on: Replica | None = None) -> AsyncGenerator[tuple[str, bool]]:
        """As `Engine.generate`, on the Triton that has the fewest replies."""
        while True:
            replica = only_on or self.least_loaded(lambda each: self._engines[each].reply_count + self._foreign[each])
            try:
                async with contextlib.aclosing(self._engines[replica].generate(reply)) as pieces:
                    async for piece in pieces:
                        yield piece
                return
            except ElsewhereError:
                if only_on:
                    raise

    async def complete(self, reply: Reply, only_on: Replica | None = None) -> str:
        async with contextlib.aclosing(self.generate(reply, only_on)) as pieces:
            return "".join([text async for text, _ in pieces])

    async def log_probability(self, prompt: Prompt, tokens: Sequence[int]) -> float:
        reply = self.start(Request(prompt, Sampling(seed=0, max_tokens=len(tokens) + 1, temperature=0), scoring=True))
        reply.tokens += tokens
        await self.complete(reply)
        return reply.log_probability

    async def run(self) -> None:
        await together([super().run(), *(engine.run() for engine in self._engines.values())])

    async def drain(self) -> None:
        await asyncio.gather(*(engine.close() for engine in self._engines.values()))
        for model, number in self.versions.items():
            telemetry.CACHE_SLOTS.remove(model, number)

    async def ping(self, replica: Replica, version: Version) -> None:
        arrays: dict[str, Any] = dict(IDLE)
        if version.model in PARTS[1:]:
            arrays["states"] = np.zeros((0, 1), np.float32)
        if version.model not in PARTS[:-1]:
            arrays["sampling"] = np.zeros((1, len(Knob)))
        [held] = (await replica.triton.infer(version, arrays))["held_slots"].tolist()
        self._held[replica], self._foreign[replica] = held, max(held - self._engines[replica].reply_count, 0)
        telemetry.CACHE_SLOTS.labels(*version).set(sum(self._held[each] for each in self.replicas if not each.lost_at))
