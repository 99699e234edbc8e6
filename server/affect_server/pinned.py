"""One unit at fixed versions, as the orchestrator holds it: loads it into Triton, watches it, and revives it."""

import abc
import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from affect_server import telemetry
from affect_server.errors import BackendError, DeadModelError
from affect_server.repository import Manifest, Repository
from affect_server.routing import Version, Versions, label, members
from affect_server.tasks import to_the_end
from affect_server.triton import Triton

HEARTBEAT_S = 1
RETRY_S = 0.2
MAX_OUTAGE_S = 120  # calls that were accepted wait this long for a lost model
logger = logging.getLogger(__name__)


class PinnedModel(abc.ABC):
    def __init__(self, repository: Repository, triton: Triton, unit: str, versions: Versions) -> None:
        """Reads the versions' files, so it may run in a thread."""
        self.unit, self.versions = unit, versions
        self.labels = unit, label(versions)
        self.call_count = 0  # of calls under way on it
        self.lost_at: float | None = None
        self._repository, self._triton = repository, triton
        self._failed = False  # whether its last piece of real work did
        self._recovery: asyncio.Task[None] | None = None

    @abc.abstractmethod
    async def probe(self) -> None:
        """Do a little real work, or raise `BackendError`."""

    @abc.abstractmethod
    async def _ping(self, version: Version) -> None:
        """The cheapest inference that reaches the version's process. Triton calls a dead one ready."""

    async def load(self) -> None:
        """Have every version loaded and answering, whether or not it already is."""
        await to_the_end(map(self._load, members(self.versions)))

    async def run(self) -> None:
        """Keep `lost_at` true and the model alive, until cancelled."""
        try:
            while True:
                try:
                    if self._failed:
                        await self.probe()
                    for version in members(self.versions):
                        await self._ping(version)
                    self.lost_at = None
                except BackendError as error:
                    self._lose(error)
                    try:
                        await self.recover()
                    except BackendError as cause:
                        logger.error("%s %s does not recover: %s", *self.labels, cause)
                        await asyncio.sleep(HEARTBEAT_S)
                await asyncio.sleep(RETRY_S if self.lost_at else HEARTBEAT_S)
        finally:
            if self._recovery:
                self._recovery.cancel()

    async def drain(self) -> None:  # noqa: B027
        """Free what it holds in Triton. No call is under way."""

    async def recover(self) -> None:
        """Wait until the model answers again. All callers share one effort."""
        if not self._recovery or self._recovery.done():
            self._recovery = asyncio.create_task(self._recover(), context=contextvars.Context())
        await asyncio.shield(self._recovery)

    def _lose(self, error: BackendError) -> None:
        if not self.lost_at:
            logger.warning("%s %s is lost: %s", *self.labels, error)
            self.lost_at = time.monotonic()

    async def _recover(self) -> None:
        deadline = time.monotonic() + MAX_OUTAGE_S
        while True:
            try:
                return await self.load()
            except BackendError as error:
                self._lose(error)
                if time.monotonic() > deadline or not all(map(self._repository.is_in_place, members(self.versions))):
                    raise
            await asyncio.sleep(RETRY_S)

    async def _load(self, version: Version) -> None:
        if await self._triton.is_ready(version):
            try:
                return await self._ping(version)
            except BackendError as error:
                self._lose(error)
            logger.warning("restarting the process of %s", version)
            telemetry.RESTARTS.labels(version.model).inc()
            with contextlib.suppress(OSError):  # then loading fails, with the cause
                (self._repository.folder(*version) / Manifest.FILE).touch()  # Triton reloads what looks changed
        await self._triton.load(version.model)
        return await self._ping(version)

    async def _work(self, version: Version, arrays: Mapping[str, NDArray[Any]]) -> Any:
        try:
            result = await self._triton.infer(version, arrays)
        except BackendError as error:
            telemetry.TRITON_ERRORS.labels(*self.labels).inc()
            if isinstance(error, DeadModelError):  # at once, since each further call takes a second to fail
                self._lose(error)
            self._failed = True
            raise
        self._failed, self.lost_at = False, None
        return result
