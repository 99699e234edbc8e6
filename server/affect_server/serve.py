"""`affectserve serve`: export on the first start, bring up Triton, serve until told to stop, then drain."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import logging
import signal
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from affect.v1 import admin_service_pb2, admin_service_pb2_grpc, affect_service_pb2_grpc
from affect_server import launcher, quality, security, telemetry, units
from affect_server.access import channel_credentials, is_loopback
from affect_server.admin import AdminService
from affect_server.edge import Edge
from affect_server.errors import AffectError
from affect_server.flags import environment_without_flags, flag
from affect_server.fleet import Fleet, Spawn
from affect_server.monitor import SERVICE, Monitor
from affect_server.repository import FLOWS, SCREENER, Flow, Repository
from affect_server.service import AffectService, ServiceSettings
from affect_server.staging import export_command
from affect_server.swaps import Swaps
from affect_server.triton import Triton, wait_until_live

ADMIN_SERVICE = admin_service_pb2.DESCRIPTOR.services_by_name["AdminService"].full_name
FLUSH_S = 0.5
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServeSettings(telemetry.TelemetrySettings, ServiceSettings, security.ListenSettings):
    repository: Path = flag("Triton model repository", Path("model_repository"))
    flows: tuple[Flow, ...] = flag("what to serve; retrieve brings Rewrite and Classify too (default: both)", ())
    probes: Path | None = flag("table of lines for the quality probe (default: built-in English ones)", None)
    drain_s: float = flag("seconds that calls under way get to finish after SIGTERM", 25.0, low=0)
    triton: tuple[str, ...] = flag("HOST:PORT of each Triton that serves the same repository (default: start one)", ())
    triton_port: int = flag("loopback port of the embedded Triton; 0 picks a free one", 0, low=0, high=65535)
    triton_ca: Path | None = flag("use TLS toward --triton, trusting the authority in this PEM file", None)
    triton_cert: Path | None = flag("PEM certificate to show --triton, for mutual TLS", None)
    triton_key: Path | None = flag("its private key", None)


def serve(settings: ServeSettings) -> None:
    if settings.triton and settings.triton_port:
        raise AffectError("give --triton or --triton-port, not both")
    encrypted = settings.triton_ca or settings.triton_cert or settings.triton_key
    if (far := [each for each in settings.triton if not is_loopback(each)]) and not (
        encrypted or settings.allow_plaintext
    ):
        raise AffectError(
            f"the admin secret would go to {far[0]} unencrypted; "
            "give --triton-ca, or --allow-plaintext if that network is private"
        )
    if not settings.triton:
        if encrypted:
            raise AffectError("TLS toward Triton needs --triton; the embedded one is on loopback")
        launcher.runtime_for(Repository(settings.repository))  # fail now, not after the export
    asyncio.run(_serve(settings))


async def _serve(settings: ServeSettings) -> None:
    """Start up and then wait. A signal or a dead worker ends that, and the stack unwinds in reverse order."""
    stop: asyncio.Future[None] = asyncio.Future()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.cancel)

    def report(done: asyncio.Task[None]) -> None:
        if not done.cancelled() and (error := done.exception()) and not stop.done():
            stop.set_exception(error)

    def spawn(worker: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(worker, context=contextvars.Context())
        task.add_done_callback(report)
        return task

    async with contextlib.AsyncExitStack() as stack:
        starting = asyncio.create_task(_start(settings, stack, spawn))
        await asyncio.wait([starting, stop], return_when=asyncio.FIRST_COMPLETED)
        starting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await starting
        with contextlib.suppress(asyncio.CancelledError):
            await stop
        logger.info("stopping")


async def _start(settings: ServeSettings, stack: contextlib.AsyncExitStack, spawn: Spawn) -> None:
    keys, repository = security.read_api_keys(settings.api_key_file), Repository(settings.repository)
    host = security.checked_host(settings, keys is not None)
    probes = quality.read_probes(settings.probes or quality.BUILT_IN)
    pems = settings.triton_ca, settings.triton_cert, settings.triton_key
    credentials = channel_credentials(*pems) if any(pems) else None
    flows = tuple(dict.fromkeys(settings.flows or FLOWS))
    models = [model for flow in flows for model in FLOWS[flow]] + [SCREENER] * settings.screen
    repository.prepare(models)
    secret, secret_place = repository.admin_secret()
    edge = Edge(keys, secret)
    server, address = security.bind(settings, host, [edge])
    metrics_port = stack.enter_context(telemetry.exporting(settings, host))
    if missing := repository.missing(models):
        await _export_shipped(repository, missing)

    addresses = dict.fromkeys(settings.triton or [f"127.0.0.1:{launcher.claim(settings.triton_port)}"])
    tritons = [Triton(each, secret, credentials) for each in addresses]
    for triton in tritons:
        stack.push_async_callback(triton.close)
    if not settings.triton:
        await stack.enter_async_context(_running(spawn(launcher.supervise(repository, tritons[0], secret))))
    await wait_until_live(tritons, launcher.START_S)
    fleet = Fleet(repository, functools.partial(units.build, repository, tritons, settings), spawn)
    stack.push_async_callback(fleet.close)
    swaps = Swaps(repository, tritons, fleet, models, probes)
    await swaps.start()
    if "retrieve" in flows and settings.ranker in ("smn", "msn") and not fleet.serving(f"matcher.{settings.ranker}"):
        raise AffectError(f"--ranker is {settings.ranker}, but {repository.root} has no such matcher")
    await stack.enter_async_context(_running(spawn(swaps.run())))

    monitor = Monitor(tritons, fleet)
    await monitor.report(serving=True)
    affect_service_pb2_grpc.add_AffectServiceServicer_to_server(
        AffectService(fleet, flows, settings, len(tritons)), server
    )
    admin_service_pb2_grpc.add_AdminServiceServicer_to_server(AdminService(swaps), server)
    health_pb2_grpc.add_HealthServicer_to_server(monitor.health, server)
    reflection.enable_server_reflection([SERVICE, ADMIN_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    gc.freeze()  # a full collection over all that was imported would stall every call
    await server.start()
    stack.push_async_callback(_drain, server, edge, settings.drain_s)
    await stack.enter_async_context(_running(spawn(monitor.run())))
    if metrics_port:
        print(f"Metrics are at http://{address.rpartition(':')[0]}:{metrics_port}/metrics")
    print(f"Triton at {','.join(addresses)} has {fleet.describe()}; the admin secret is in {secret_place}")
    print(f"affectserve is ready at {address}", flush=True)


@contextlib.asynccontextmanager
async def _running(task: asyncio.Task[None]) -> AsyncIterator[None]:
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _drain(server: grpc.aio.Server, edge: Edge, timeout_s: float) -> None:
    """Take no more calls, and wait for ours alone: a watch on health would never end."""
    stopping = asyncio.create_task(server.stop(timeout_s))
    await asyncio.wait([stopping], timeout=0.05)
    while edge.call_count and not stopping.done():
        await asyncio.wait([stopping], timeout=0.05)
    await server.stop(FLUSH_S)
    await stopping


async def _export_shipped(repository: Repository, models: list[str]) -> None:
    """In a child process, so that the orchestrator never imports torch."""
    logger.info(
        "exporting the shipped %s to %s, after a download of up to 2.9 GB unless it is cached",
        ", ".join(models),
        repository.root,
    )
    process = await asyncio.create_subprocess_exec(
        *export_command(repository, models), env=environment_without_flags(), start_new_session=True
    )
    try:
        if await process.wait():
            raise AffectError(
                "the export failed, for the reason above; with --flows, one flow can be served without the other"
            )
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()  # safe at any point: the next export clears up after it
        await process.wait()
