"""The decode loop, and the life of a request.

1. The service validates a request and calls `Engine.generate`, which queues a `Reply` with the scheduler.
2. `Engine.run` asks the scheduler for a batch. A new reply joins the running ones with its prefill.
3. One call to the pinned decoder gives each of them a token, or several where drafts prove right.
   New text goes to the reply's own queue, so a slow reader delays nobody.
4. When the reply ends or its caller goes, the scheduler drops it and the next step frees its cache. A step in flight
   is not cancelled for that, because it could stop between two parts.
5. If a step fails, its replies wait for the decoder to recover and then prefill again from their tokens. With
   several Tritons, each has its own engine, and replies leave one that is lost for another.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator
from typing import Protocol

from affect_server.errors import BackendError
from affect_server.reply import Reply
from affect_server.scheduler import FULL_RETRY_S, Batch, Scheduler
from affect_server.step import Result, Step

TRIES = 5  # of one token
logger = logging.getLogger(__name__)


class Decoder(Protocol):
    async def recover(self) -> None:
        """Wait until the models answer, or raise `BackendError`."""

    async def infer(self, step: Step) -> list[Result]:
        """A result for each of the step's sequences."""


class Engine:
    def __init__(self, scheduler: Scheduler, decoder: Decoder) -> None:
        self._scheduler = scheduler
        self._decoder = decoder
        self._listeners: dict[Reply, asyncio.Queue[tuple[str, bool] | BackendError]] = {}
        self._work = asyncio.Event()
        self._closing = False
        self._closed = asyncio.Event()

    async def generate(self, reply: Reply) -> AsyncGenerator[tuple[str, bool]]:
        """Each piece of the reply's text, and whether it is the last. Closing the generator cancels the reply."""
        self._scheduler.add(reply)
        news = self._listeners[reply] = asyncio.Queue()
        self._work.set()
        try:
            last = False
            while not last:
                item = await news.get()
                if isinstance(item, BackendError):
                    raise item
                _, last = item
                yield item
        finally:
            del self._listeners[reply]
            self._scheduler.remove(reply)
            self._work.set()

    @property
    def reply_count(self) -> int:
        return len(self._listeners)

    async def run(self) -> None:
        """Step until `close` has been called and no work is left."""
        while (batch := self._scheduler.next_batch(time.monotonic())) or not self._closing:
            if batch is None:
                self._work.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._work.wait(), FULL_RETRY_S if self._scheduler.waiting else None)
                continue
            try:
                results = await self._decoder.infer(batch.step)
            except BackendError as error:
                await self._recover(batch, error)
                continue
            for reply, text in self._scheduler.record(batch, results, time.monotonic()):
                self._listeners[reply].put_nowait((text, reply.finish is not None))
        self._closed.set()

    async def close(self) -> None:
        self._closing = True
        self._work.set()
        await self._closed.wait()

    async def _recover(self, batch: Batch, error: BackendError) -> None:
        logger.warning("a step failed: %s", error)
        self._scheduler.rewind(batch)
        self._fail([reply for reply in batch.replies if reply.failure_count >= TRIES], error)
        if self._scheduler.waiting:
            try:
                await self._decoder.recover()
            except BackendError as lost:
                self._fail(list(self._scheduler.waiting), lost)

    def _fail(self, replies: list[Reply], error: BackendError) -> None:
        for reply in replies:
            if reply in self._listeners:
                self._scheduler.remove(reply)
                self._listeners[reply].put_nowait(error)
