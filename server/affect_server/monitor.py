"""gRPC health. Triton calls a model ready even when its process has died, so only an inference counts."""

import asyncio

from grpc_health.v1 import health, health_pb2

from affect.v1 import affect_service_pb2 as pb
from affect_server.engine import Engine
from affect_server.errors import BackendError, OverloadedError
from affect_server.release import Release
from affect_server.reply import Request, Sampling

SERVICE = pb.DESCRIPTOR.services_by_name["AffectService"].full_name
PROBE_AGAIN_S = 1


class Monitor:
    def __init__(self, engine: Engine, release: Release) -> None:
        self.health = health.aio.HealthServicer()
        self._engine = engine
        self._release = release

    async def probe(self) -> None:
        """Write one token and report SERVING, or raise `BackendError`."""
        encoder = self._release.encoder
        request = Request(encoder.prompt([encoder.encode("a")[:1]]), Sampling(seed=0, max_tokens=1))
        async for _ in self._engine.generate(self._release.start(request)):
            await self._report(serving=True)

    async def run(self, fatal: bool) -> None:
        """Probe whenever a reply has failed. If the probe fails too, raise if `fatal`, or else wait for Triton."""
        while await self._engine.failed.wait():
            try:
                await self.probe()
                self._engine.failed.clear()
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
