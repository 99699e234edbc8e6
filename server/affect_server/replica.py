"""A pinned model in one Triton: loads it there, watches it, and revives it."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from affect_server import telemetry
from affect_server.errors import BackendError, DeadModelError, ElsewhereError
from affect_server.repository import Manifest
from affect_server.routing import Version, members
from affect_server.triton import Triton

if TYPE_CHECKING:
    from affect_server.pinned import PinnedModel

HEARTBEAT_S = 1
RETRY_S = 0.2
MAX_OUTAGE_S = 120  # calls that were accepted wait this long for a lost model
logger = logging.getLogger(__name__)


class Replica:
    def __init__(self, model: PinnedModel, triton: Triton) -> None:
        self.triton = triton
        self.lost_at: float | None = None
        self.failed = False  # whether its last piece of real work did
        self.answered_at = 0.0
        self.call_count = 0  # to Triton, under way
        self._model = model
        self._recovery: asyncio.Task[None] | None = None

    async def work(self, version: Version, arrays: Mapping[str, NDArray[Any]]) -> Any:
        self.call_count += 1
        try:
            result = await self.triton.infer(version, arrays)
        except BackendError as error:
            telemetry.TRITON_ERRORS.labels(*self._model.labels).inc()
            if isinstance(error, DeadModelError):  # at once, since each further call takes a second to fail
                self.lose(error)
            self.failed = True
            raise
        finally:
            self.call_count -= 1
        if arrays["tokens"].size:  # a step that only releases proves nothing
            self.failed, self.lost_at, self.answered_at = False, None, time.monotonic()
        return result

    async def run(self) -> None:
        """Keep `lost_at` true and the model alive, until cancelled."""
        try:
            while True:
                try:
                    if self.failed:
                        await self._model.probe(self)
                    for version in members(self._model.versions):
                        await self._model.ping(self, version)
                    self.lost_at = None
                except BackendError as error:
                    self.lose(error)
                    try:
                        await asyncio.shield(self._recovering())
                    except BackendError as cause:
                        logger.error("%s %s does not recover: %s", *self._model.labels, cause)
                        await asyncio.sleep(HEARTBEAT_S)
                await asyncio.sleep(RETRY_S if self.lost_at else HEARTBEAT_S)
        finally:
            if self._recovery:
                self._recovery.cancel()

    async def recover(self) -> None:
        """Wait until the model answers here again. Raises `ElsewhereError` if another Triton has it sooner."""
        recovery = self._recovering()
        while self.is_sound() or not any(each.is_sound() for each in self._model.replicas):
            if recovery.done():
                return recovery.result()
            await asyncio.wait([recovery], timeout=RETRY_S / 4)
        raise ElsewhereError(f"Triton at {self.triton.address} has lost {self._model.unit}")

    def is_sound(self) -> bool:
        return not (self.lost_at or self.failed or self.triton.silent_since)

    def lose(self, error: BackendError) -> None:
        if not self.lost_at:
            logger.warning("%s %s is lost: %s", *self._model.labels, error)
            self.lost_at = time.monotonic()

    async def load(self, version: Version) -> None:
        if await self.triton.is_loaded(version):
            try:
                return await self._model.ping(self, version)
            except BackendError as error:
                self.lose(error)
            logger.warning("restarting the process of %s", version)
            telemetry.RESTARTS.labels(version.model).inc()
            with contextlib.suppress(OSError):  # then loading fails, with the cause
                (self._model.repository.folder(*version) / Manifest.FILE).touch()  # Triton reloads what looks changed
        await self.triton.load(version.model)
        return await self._model.ping(self, version)

    def _recovering(self) -> asyncio.Task[None]:
        """All callers share one effort."""
        if not self._recovery or self._recovery.done():
            self._recovery = asyncio.create_task(self._recover(), context=contextvars.Context())
        return self._recovery

    async def _recover(self) -> None:
        deadline, model = time.monotonic() + MAX_OUTAGE_S, self._model
        while True:
            try:
                return await model.load_into(self)
            except BackendError as error:
                self.lose(error)
                if time.monotonic() > deadline or not all(map(model.repository.is_in_place, members(model.versions))):
                    raise
            await asyncio.sleep(RETRY_S)
