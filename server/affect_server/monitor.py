"""gRPC health: SERVING while Triton is live and every model that takes requests answers its heartbeat."""

import asyncio

from grpc_health.v1 import health, health_pb2

from affect.v1 import affect_service_pb2 as pb
from affect_server import telemetry
from affect_server.fleet import Fleet
from affect_server.triton import Triton

SERVICE = pb.DESCRIPTOR.services_by_name["AffectService"].full_name
EVERY_S = 0.25


class Monitor:
    def __init__(self, triton: Triton, fleet: Fleet) -> None:
        self.health = health.aio.HealthServicer()
        self._triton, self._fleet = triton, fleet

    async def run(self) -> None:
        reported = None
        try:
            while True:
                serving = await self._triton.is_live() and not any(model.lost_at for model in self._fleet.live())
                if serving != reported:
                    await self.report(reported := serving)
                await asyncio.sleep(EVERY_S)
        finally:
            await self.report(serving=False)

    async def report(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        telemetry.SERVING.set(serving)
        for name in (health.OVERALL_HEALTH, SERVICE):
            await self.health.set(name, status)
