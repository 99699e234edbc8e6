"""`affectserve serve`: export on the first start, bring up Triton, serve until told to stop, then drain."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import re
import signal
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from affect.v1 import affect_service_pb2_grpc as pb_grpc
from affect_server.errors import AffectError
from affect_server.flags import environment_without_flags, flag
from affect_server.generation import Generation
from affect_server.launcher import EmbeddedTriton, embedded_triton, find_wheel
from affect_server.monitor import SERVICE, Monitor
from affect_server.rdr.retrieval import Retrieval, RetrievalSettings
from affect_server.repository import FLOWS, Flow, Repository
from affect_server.scheduler import Limits
from affect_server.service import AffectService
from affect_server.staging import export_command
from affect_server.triton import Triton

DRAIN_S = 10
MAX_MESSAGE_BYTES = 16 * 2**20
TRITON_START_S = 30
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Limits, RetrievalSettings):
    port: int = flag("gRPC port; 0 picks a free one", 50051, low=0, high=65535)
    host: str = flag("IP address to listen on", "127.0.0.1")
    allow_unauthenticated: bool = flag(
        "allow a --host beyond loopback, although calls are neither checked nor encrypted", False
    )
    repository: Path = flag("Triton model repository", Path("model_repository"))
    flows: tuple[Flow, ...] = flag("what to serve; retrieve brings Rewrite and Classify too (default: both)", ())
    triton: str | None = flag("HOST:PORT of a Triton that serves the same repository (default: start one)", None)
    triton_port: int = flag("loopback port of the embedded Triton; 0 picks a free one", 0, low=0, high=65535)


def serve(settings: ServeSettings) -> None:
    if settings.triton and settings.triton_port:
        raise AffectError("give --triton or --triton-port, not both")
    if not settings.triton:
        find_wheel()  # fail now, not after the export
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(_serve(settings))


async def _serve(settings: ServeSettings) -> None:
    """Start up and then wait. A signal or a dead worker ends that, and the stack unwinds in reverse order."""
    stop: asyncio.Future[None] = asyncio.Future()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.cancel)
    async with contextlib.AsyncExitStack() as stack:
        starting = asyncio.create_task(_start(settings, stack, stop))
        await asyncio.wait([starting, stop], return_when=asyncio.FIRST_COMPLETED)
        starting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await starting
        with contextlib.suppress(asyncio.CancelledError):
            await stop
        logger.info("stopping")


async def _start(settings: ServeSettings, stack: contextlib.AsyncExitStack, stop: asyncio.Future[None]) -> None:
    def watch(worker: Awaitable[Any]) -> asyncio.Future[Any]:
        """Stop the service, with the worker's error, if it fails."""

        def report(done: asyncio.Future[Any]) -> None:
            if not done.cancelled() and (error := done.exception()) and not stop.done():
                stop.set_exception(error)

        task = asyncio.ensure_future(worker)
        task.add_done_callback(report)
        return task

    server, address = _bind(settings)
    repository = Repository(settings.repository)
    names = settings.flows or tuple(FLOWS)
    models = [model for name in names for model in FLOWS[name]]
    repository.prepare(models)
    if missing := repository.missing(models):
        await _export_shipped(repository, missing)

    secret, secret_place = _admin_token(repository)
    embedded = (
        None
        if settings.triton
        else await stack.enter_async_context(embedded_triton(repository, settings.triton_port, secret))
    )
    triton = Triton(embedded.address if embedded else str(settings.triton), secret)
    stack.push_async_callback(triton.client.close)
    generation = Generation(repository, triton, settings) if "generate" in names else None
    retrieval = Retrieval(repository, triton, settings) if "retrieve" in names else None
    flows = [flow for flow in (generation, retrieval) if flow]
    if embedded:
        stack.callback(watch(_raise_on_exit(embedded)).cancel)
    await triton.wait_until_live(TRITON_START_S)
    if embedded:
        try:
            embedded.hide(secret)
        except OSError as error:
            logger.warning("other users of this machine can read the admin secret in Triton's command line (%s)", error)
    await asyncio.gather(*(model.load() for flow in flows for model in flow.models))

    for engine in (engine for flow in flows for engine in flow.engines):
        stack.push_async_callback(asyncio.wait, [watch(engine.run())], timeout=DRAIN_S)
        stack.callback(engine.close)
    monitor = Monitor([flow.probe for flow in flows])
    await monitor.probe()
    stack.callback(watch(monitor.run(fatal=embedded is not None)).cancel)

    pb_grpc.add_AffectServiceServicer_to_server(AffectService(generation, retrieval, monitor.failed), server)
    health_pb2_grpc.add_HealthServicer_to_server(monitor.health, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    await server.start()
    stack.push_async_callback(server.stop, DRAIN_S)
    stack.push_async_callback(monitor.health.enter_graceful_shutdown)
    versions = ", ".join(f"{model} {version}" for flow in flows for model, version in flow.versions.items())
    print(f"Triton at {triton.address} has {versions}; its admin secret is in {secret_place}")
    print(f"affectserve is ready at {address}", flush=True)


def _bind(settings: ServeSettings) -> tuple[grpc.aio.Server, str]:
    try:
        host = ipaddress.ip_address("127.0.0.1" if settings.host == "localhost" else settings.host)
    except ValueError as error:
        raise AffectError(f"--host must be an IP address; got {settings.host}") from error
    if not host.is_loopback and not settings.allow_unauthenticated:
        raise AffectError(
            f"--host {host} would let anyone who can reach it call the service; "
            "add --allow-unauthenticated if that is meant"
        )
    name = f"[{host}]" if host.version == 6 else str(host)
    # With so_reuseport, a second server would silently share the port.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)])
    try:
        return server, f"{name}:{server.add_insecure_port(f'{name}:{settings.port}')}"
    except RuntimeError as error:
        raise AffectError(f"cannot listen on {name}:{settings.port}; if it is in use, choose another --port") from error


def _admin_token(repository: Repository) -> tuple[str, str]:
    """The secret, and where it is kept."""
    given = os.environ.get("AFFECTSERVE_ADMIN_TOKEN")
    secret, place = (
        (given, "AFFECTSERVE_ADMIN_TOKEN") if given else (repository.admin_token(), str(repository.admin_token_path))
    )
    if not re.fullmatch(r"[!-~]+", secret):
        raise AffectError(f"the admin secret in {place} must be printable ASCII without spaces")
    return secret, place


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


async def _raise_on_exit(embedded: EmbeddedTriton) -> None:
    raise AffectError(f"Triton exited with status {await embedded.process.wait()}; see {embedded.log}")
