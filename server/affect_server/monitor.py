"""gRPC health: SERVING while every model that takes requests answers its heartbeat in a Triton that is live."""

import asyncio
import time
from collections.abc import Sequence

from grpc_health.v1 import health, health_pb2

from affect.v1 import affect_service_pb2 as pb
from affect_server import telemetry
from affect_server.fleet import Fleet
from affect_server.triton import Triton, answering

SERVICE = pb.DESCRIPTOR.services_by_name["AffectService"].full_name
EVERY_S = 0.25
GONE_S = 2.5  # after so long a silence, a Triton's work moves to the others


class Monitor:
    def __init__(self, tritons: Sequence[Triton], fleet: Fleet) -> None:
        self.health = health.aio.HealthServicer()
        self._tritons, self._fleet = tritons, fleet

    async def run(self) -> None:
        reported = None
        try:
            while True:
                live = await answering(self._tritons)
                for triton in self._tritons:
                    telemetry.TRITON_UP.labels(triton.address).set(triton in live)
                    if live and triton.silent_since and time.monotonic() - triton.silent_since > GONE_S:
                        triton.abandon_calls()
                serving = bool(live) and not any(model.lost_at for model in self._fleet.live())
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
