"""The decode loop, and the life of a request.

1. The service validates a request and calls `Engine.generate`, which queues a `Reply` with the scheduler.
2. `Engine.run` asks the scheduler for a batch. A new reply joins the running ones with its prefill.
3. One call to the pinned decoder gives each of them a token, or several where drafts prove right.
   New text goes to the reply's own queue, so a slow
   reader delays nobody.
4. When the reply ends or its caller goes, the scheduler drops it and the next step frees its cache. A step in flight
   is never cancelled, because it could stop between two parts.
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

RETRY_DELAYS_S = (0.0, 0.5, 2.0)
logger = logging.getLogger(__name__)


class Decoder(Protocol):
    async def load(self) -> None:
        """Make the models ready, whether or not they already are."""

    async def infer(self, step: Step) -> list[Result]:
        """A result for each of the step's sequences."""


class Engine:
    def __init__(self, scheduler: Scheduler, decoder: Decoder) -> None:
        self._scheduler = scheduler
        self._decoder = decoder
        self._listeners: dict[Reply, asyncio.Queue[tuple[str, bool] | BackendError]] = {}
        self._failures: dict[Reply, int] = {}
        self._work = asyncio.Event()
        self._closing = False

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
            self._failures.pop(reply, None)
            self._scheduler.remove(reply)
            self._work.set()

    async def complete(self, reply: Reply) -> str:
        async with contextlib.aclosing(self.generate(reply)) as pieces:
            return "".join([text async for text, _ in pieces])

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

    def close(self) -> None:
        self._closing = True
        self._work.set()

    async def _recover(self, batch: Batch, error: BackendError) -> None:
        """Let the step's replies start over from their tokens, and fail those that have used up their tries."""
        logger.warning("a step failed: %s", error)
        self._scheduler.rewind(batch)
        delays = []
        for reply in batch.replies:
            if reply in self._listeners:
                failures = self._failures.get(reply, 0)
                self._failures[reply] = failures + 1
                if failures < len(RETRY_DELAYS_S):
                    delays.append(RETRY_DELAYS_S[failures])
                else:
                    self._scheduler.remove(reply)
                    self._listeners[reply].put_nowait(error)
        if delays:
            await asyncio.sleep(max(delays))
            try:
                await self._decoder.load()  # a restarted Triton has forgotten the pinned ensemble
            except BackendError as load_error:
                logger.warning("reloading failed: %s", load_error)
