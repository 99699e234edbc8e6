"""A model without a cache, in Triton. Calls that come together share one call to it."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affect_server import telemetry
from affect_server.errors import BackendError, ElsewhereError
from affect_server.pinned import PinnedModel
from affect_server.rdr.inputs import InputEncoder, Tokens
from affect_server.replica import HEARTBEAT_S, Replica
from affect_server.repository import Repository, StatelessManifest
from affect_server.routing import Version, Versions, members
from affect_server.tasks import reading
from affect_server.tokenizer import read_tokenizer
from affect_server.triton import Triton

MAX_BATCH = 256  # as in the models' configs
MAX_IN_FLIGHT = 2  # the next batch is in Triton's queue when one is done
TRIES = 4
Outputs = NDArray[np.float32]


class _Waiting(NamedTuple):
    rows: NDArray[np.int32]
    outputs: asyncio.Future[Outputs]


class PinnedStateless(PinnedModel):
    output_size = 1

    def __init__(self, repository: Repository, tritons: Sequence[Triton], unit: str, versions: Versions) -> None:
        super().__init__(repository, tritons, unit, versions)
        [self._version] = members(versions)
        self.folder = repository.folder(*self._version)
        self.manifest = StatelessManifest.load(self.folder)
        self.inputs = InputEncoder(read_tokenizer(self.folder))
        self._waiting: list[_Waiting] = []
        self._senders: set[asyncio.Task[None]] = set()
        self._batch_size = telemetry.BATCH_SIZE.labels(*self.labels)

    def sample(self) -> NDArray[np.int32]:
        """The least input that the model reads."""
        return np.array([self.inputs.text_row([])], np.int32)

    async def infer(self, rows: NDArray[np.int32]) -> Outputs:
        """An output for each of up to `MAX_BATCH` rows. If the caller goes before they are sent, they never are."""
        self._waiting.append(waiting := _Waiting(rows, asyncio.Future()))
        if len(self._senders) < MAX_IN_FLIGHT * len(self.replicas):
            self._senders.add(asyncio.create_task(self._send_all(), context=contextvars.Context()))
        return await waiting.outputs

    async def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return await reading(texts, lambda: self.inputs.encode(texts))

    async def probe(self, replica: Replica) -> None:
        await self._send(self.sample(), replica)

    async def drain(self) -> None:
        for sender in self._senders:
            sender.cancel()

    async def ping(self, replica: Replica, version: Version) -> None:
        in_doubt = replica.failed or replica.lost_at is not None  # then the model itself must run
        if in_doubt or time.monotonic() - replica.answered_at > HEARTBEAT_S / 4:
            self._checked(await replica.triton.infer(version, {"tokens": self.sample()}, heartbeat=not in_doubt), 1)

    async def _send_all(self) -> None:
        try:
            while batch := self._next_batch():
                try:
                    outputs = await self._send(np.concatenate([each.rows for each in batch]))
                except BackendError as error:
                    for each in batch:
                        if not each.outputs.done():
                            each.outputs.set_exception(error)
                    continue
                for each in batch:
                    own, outputs = outputs[: len(each.rows)], outputs[len(each.rows) :]
                    if not each.outputs.done():
                        each.outputs.set_result(own)
        finally:
            self._senders -= {asyncio.current_task()}

    def _next_batch(self) -> list[_Waiting]:
        """The oldest rows that are still wanted, with those of their shape that fit."""
        batch: list[_Waiting] = []
        waiting, self._waiting, room = self._waiting, [], MAX_BATCH
        for each in waiting:
            if each.outputs.done():
                continue
            if not batch or (each.rows.shape[1:] == batch[0].rows.shape[1:] and len(each.rows) <= room):
                batch.append(each)
                room -= len(each.rows)
            else:
                self._waiting.append(each)
        return batch

    async def _send(self, rows: NDArray[np.int32], only_on: Replica | None = None, tries: int = TRIES) -> Outputs:
        self._batch_size.observe(len(rows))
        replica = only_on or self.least_loaded(lambda each: each.call_count)
        try:
            result = await replica.work(self._version, {"tokens": rows})
        except BackendError:
            if tries == 1:
                raise
            with contextlib.suppress(*() if only_on else [ElsewhereError]):
                await replica.recover()
            return await self._send(rows, only_on, tries - 1)
        return self._checked(result, len(rows))

    def _checked(self, result: Any, count: int) -> Outputs:
        outputs: Outputs = result["output"]
        if outputs.shape != (count, self.output_size):
            raise BackendError(f"{self._version} gives outputs of shape {outputs.shape}, not {count, self.output_size}")
        if not np.isfinite(outputs).all():
            raise BackendError(f"{self._version} gives outputs that are not finite")
        return outputs
