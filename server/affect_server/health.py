"""`affectserve health`, for a container's health check."""

from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from affect_server.access import Access
from affect_server.calling import explaining_failures
from affect_server.client import DEFAULT_SERVER
from affect_server.errors import AffectError
from affect_server.flags import flag

TIMEOUT_S = 3


@dataclass(frozen=True, kw_only=True)
class HealthSettings(Access):
    server: str = flag("HOST:PORT of the service, or of a Triton", DEFAULT_SERVER)


def check_health(settings: HealthSettings) -> None:
    with settings.channel(grpc, settings.server, retry=False) as channel, explaining_failures(settings.server):
        stub: Any = health_pb2_grpc.HealthStub(channel)
        status = stub.Check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_S).status
    if (name := health_pb2.HealthCheckResponse.ServingStatus.Name(status)) != "SERVING":
        raise AffectError(f"{settings.server} is {name}")
    print(name)
