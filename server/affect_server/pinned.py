"""One unit at fixed versions, as the orchestrator holds it, with a replica in each Triton."""

import abc
import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence

from affect_server.errors import BackendError, ElsewhereError
from affect_server.replica import Replica
from affect_server.repository import Repository
from affect_server.routing import Version, Versions, label, members
from affect_server.tasks import to_the_end, together
from affect_server.triton import Triton, worth_asking


class PinnedModel(abc.ABC):
    def __init__(self, repository: Repository, tritons: Sequence[Triton], unit: str, versions: Versions) -> None:
        """Reads the versions' files, so it may run in a thread."""
        self.repository, self.unit, self.versions = repository, unit, versions
        self.labels = unit, label(versions)
        self.call_count = 0  # of calls under way on it
        self.replicas = [Replica(self, triton) for triton in tritons]

    @abc.abstractmethod
    async def probe(self, replica: Replica) -> None:
        """Do a little real work, or raise `BackendError`."""

    @abc.abstractmethod
    async def ping(self, replica: Replica, version: Version) -> None:
        """The cheapest inference that reaches the version's process. Triton may call a dead one ready."""

    @property
    def lost_at(self) -> float | None:
        """Since when no Triton has had it."""
        return max(times) if all(times := [each.lost_at or 0.0 for each in self.replicas]) else None

    async def load_into(self, replica: Replica) -> None:
        """Have every version loaded and answering, whether or not it already is."""
        await to_the_end(map(replica.load, members(self.versions)))

    async def load(self) -> None:
        await self._on_each(self.load_into)

    async def warm(self) -> None:
        await self._on_each(self.probe)

    async def run(self) -> None:
        """Keep the replicas alive, until cancelled."""
        await together(replica.run() for replica in self.replicas)

    async def drain(self) -> None:  # noqa: B027
        """Free what it holds in Triton. No call is under way."""

    def least_loaded(self, load: Callable[[Replica], int]) -> Replica:
        """Of those that are sound, if there are any. Equals share the work."""
        return min(self.replicas, key=lambda each: (not each.is_sound(), load(each), random.random()))

    async def _on_each(self, action: Callable[[Replica], Awaitable[None]]) -> None:
        """It must succeed in one Triton. The others count as lost until they catch up."""
        asked = worth_asking([each.triton for each in self.replicas])
        replicas = [each for each in self.replicas if each.triton in asked]
        outcomes = dict(
            zip(replicas, await asyncio.gather(*map(action, replicas), return_exceptions=True), strict=True)
        )
        for error in sorted(filter(None, outcomes.values()), key=lambda error: isinstance(error, ElsewhereError)):
            if all(outcomes.values()) or not isinstance(error, BackendError):
                raise error
        for replica in self.replicas:
            if replica in outcomes and not outcomes[replica]:
                replica.lost_at = None
            else:
                replica.lose(BackendError(outcomes.get(replica, f"Triton at {replica.triton.address} is silent")))
