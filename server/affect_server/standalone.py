"""`affectserve triton`: a Triton with our backends and guards, for orchestrators that are started apart."""

import asyncio
import contextlib
import ipaddress
import logging
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from affect_server import launcher
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.repository import Repository
from affect_server.security import TlsSettings


@dataclass(frozen=True, kw_only=True)
class TritonSettings(TlsSettings):
    repository: Path = flag("Triton model repository", Path("model_repository"))
    host: str = flag("IPv4 address to listen on", "127.0.0.1")
    port: int = flag("gRPC port", 8001, low=1, high=65535)
    threads: int = flag("for each model whose config says 0; here 0 is one for each core, pinned to it", 0, low=0)
    binary: Path | None = flag("a tritonserver that has the decoder backend (default: the wheel's)", None)
    allow_plaintext: bool = flag("allow a --host beyond loopback without mutual TLS, on a private network", False)


def run_triton(settings: TritonSettings) -> None:
    try:
        host = ipaddress.IPv4Address(settings.host)
    except ValueError as error:
        raise AffectError(f"--host must be an IPv4 address; got {settings.host}") from error
    if not (host.is_loopback or settings.client_ca or settings.allow_plaintext):
        raise AffectError(
            f"--host {host} would let anyone who can reach it run the models; "
            "give --tls-cert, --tls-key and --client-ca, or --allow-plaintext if that network is private"
        )
    settings.pems()  # Triton would not say what is wrong with them
    files = {"server-cert": settings.tls_cert, "server-key": settings.tls_key, "root-cert": settings.client_ca}
    flags = [f"--grpc-{name}={path.resolve()}" for name, path in files.items() if path]
    flags += [f"--grpc-use-ssl{'-mutual' if settings.client_ca else ''}=true"] if flags else []
    launcher.runtime_for(Repository(settings.repository), settings.binary)
    logging.basicConfig()
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_run(settings, launcher.Launch(settings.port, str(host), settings.binary, flags, settings.threads)))


async def _run(settings: TritonSettings, launch: launcher.Launch) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    repository = Repository(settings.repository)
    repository.prepare(())
    secret, place = repository.admin_secret()
    async with launcher.embedded_triton(repository, launch, secret, None) as triton:
        while triton.process.returncode is None and not _listens(launch):
            await asyncio.sleep(0.05)
        if triton.process.returncode is None:
            triton.hide(secret)
            print(f"Triton is ready at {launch.host}:{launch.port}; the admin secret is in {place}", flush=True)
        raise AffectError(f"Triton exited with status {await triton.process.wait()}")


def _listens(launch: launcher.Launch) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((launch.host, launch.port))
