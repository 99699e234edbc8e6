"""gRPC health. Triton calls a model ready even when its process has died, so only an inference counts."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from grpc_health.v1 import health, health_pb2

from affect.v1 import affect_service_pb2 as pb
from affect_server.errors import BackendError, OverloadedError

SERVICE = pb.DESCRIPTOR.services_by_name["AffectService"].full_name
PROBE_AGAIN_S = 1


class Monitor:
    def __init__(self, probes: Sequence[Callable[[], Awaitable[None]]]) -> None:
        self.health = health.aio.HealthServicer()
        self.failed = asyncio.Event()  # for whoever sees a call fail in Triton
        self._probes = probes

    async def probe(self) -> None:
        """Run every model and report SERVING, or raise `BackendError`."""
        for probe in self._probes:
            await probe()
        await self._report(serving=True)

    async def run(self, fatal: bool) -> None:
        """Probe whenever a call has failed. If the probe fails too, raise if `fatal`, or else wait for Triton."""
        while await self.failed.wait():
            try:
                await self.probe()
                self.failed.clear()
            except OverloadedError:
                pass
            except BackendError:
                await self._report(serving=False)
                if fatal:
                    raise
            await asyncio.sleep(PROBE_AGAIN_S)

    async def _report(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in (health.OVERALL_HEALTH, SERVICE):
            await self.health.set(name, status)
