"""Runs `tritonserver` as a child process: by default that of NVIDIA's `nvidia-pytriton` wheel, on loopback."""

import asyncio
import contextlib
import itertools
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from affect_server import telemetry
from affect_server.backend.stub import THREADS
from affect_server.errors import AffectError
from affect_server.repository import MODELS, PARTS, Repository
from affect_server.runtime import Runtime, ready
from affect_server.triton import ADMIN_KEY, Triton, gpu_of, read_config, wait_until_live

START_S = 30
HUNG_S = 10
RESTART_PAUSE_S = 1  # after one that did not start
STOP_GRACE_S = 3
GPU_POOL_BYTES = 2**29  # for the states between parts; in the default 64 MB, a large prefill would go by the host
BACKENDS = {"decoder": "model.py", "onnxruntime": "stand_in.py", "pytorch": "stand_in.py"}
# Asks for SIGKILL when the parent dies (PR_SET_PDEATHSIG), then becomes Triton. It could hang on SIGTERM.
# A preexec_fn is unsafe with threads.
TIED_TO_PARENT = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
# Reads Triton's pid and waits in the background for its input to close, as it does when we are killed. It then ends
# any stub that hangs in the middle of a step, and removes their files.
JANITOR = (
    'exec 3<&0; { read -r pid <&3 && { read -r _ <&3; kill -s KILL -- "-$pid"; }; '
    'rm -rf -- "$1" /dev/shm/"$2"*; } >/dev/null 2>&1 &'
)
# Loading a model amounts to running code, and the others can write files or map memory.
RESTRICTED = "model-repository,shared-memory,trace,logging"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    port: int
    host: str = "127.0.0.1"
    binary: Path | None = None  # one that has its own backends, in place of the wheel's
    flags: Sequence[str] = ()
    thread_count: int = 0


@dataclass(frozen=True)
class EmbeddedTriton:
    process: asyncio.subprocess.Process

    def hide(self, secret: str) -> None:
        """Blank the secret in the running server's command line, which any local user can read."""
        proc = Path("/proc") / str(self.process.pid)
        try:
            start = int((proc / "stat").read_text().rpartition(")")[2].split()[45])  # arg_start
            at = (proc / "cmdline").read_bytes().index(f"{ADMIN_KEY}={secret}".encode()) + len(ADMIN_KEY) + 1
            with (proc / "mem").open("r+b", buffering=0) as memory:
                memory.seek(start + at)
                memory.write(b"*" * len(secret.encode()))
        except (OSError, ValueError) as error:
            logger.warning("other users of this machine can read the admin secret in Triton's command line (%s)", error)


def runtime_for(repository: Repository, binary: Path | None = None) -> Runtime:
    """This can take minutes the first time, so call it before anything waits for Triton."""
    backends = {read_config(path).backend for path in map(repository.config, MODELS) if path.exists()}
    return ready(torchscript="pytorch" in backends and not binary)  # another Triton has that backend itself


async def supervise(repository: Repository, triton: Triton, admin_token: str) -> None:
    """Keep a Triton running at `triton`'s address until cancelled. Raises `AffectError` if the first does not start."""
    launch, log = Launch(int(triton.address.rpartition(":")[2])), repository.state / "triton.log"
    answered = False

    async def watch(embedded: EmbeddedTriton) -> None:
        nonlocal answered
        await wait_until_live([triton], START_S)
        answered = True
        embedded.hide(admin_token)
        while True:
            await asyncio.sleep(1)
            await wait_until_live([triton], HUNG_S)

    for restart_count in itertools.count():
        answered = False
        async with embedded_triton(repository, launch, admin_token, log) as embedded:
            tasks = [asyncio.create_task(embedded.process.wait()), asyncio.create_task(watch(embedded))]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            status = embedded.process.returncode
        cause = f"Triton {'stopped answering' if status is None else f'exited with status {status}'}; see {log}"
        if not restart_count and not answered:
            raise AffectError(cause)
        logger.error("%s. Restarting it", cause)
        telemetry.RESTARTS.labels("triton").inc()
        await asyncio.sleep(0 if answered else RESTART_PAUSE_S)


@contextlib.asynccontextmanager
async def embedded_triton(
    repository: Repository, launch: Launch, admin_token: str, log: Path | None
) -> AsyncIterator[EmbeddedTriton]:
    """Start Triton, without waiting for it. Leaving the block ends it and removes its shared memory.

    Call this from the main thread: Triton is told to end when the thread that started it does.
    """
    runtime = await asyncio.to_thread(runtime_for, repository, launch.binary)
    claim(launch.port)
    gpus = {gpu_of(path) for path in map(repository.config, PARTS) if path.exists()} - {None}
    region = f"affectserve_{secrets.token_hex(6)}_"
    with contextlib.ExitStack() as stack:
        last = stack.enter_context(contextlib.ExitStack())  # so that the janitor races no clearing up of ours
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="affectserve-"))
        command = ["/bin/sh", "-c", JANITOR, "janitor", folder, region]
        janitor = last.enter_context(
            subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
        )
        janitor.wait()
        output = stack.enter_context(log.open("a")) if log else None
        program, libraries = (
            ([str(launch.binary.resolve())], []) if launch.binary else _lay_out_wheel(runtime, Path(folder, "backends"))
        )
        environment = os.environ | {
            "PATH": f"{runtime.folder / 'bin'}:{os.environ.get('PATH', '')}",  # the stub adopts the first python3
            "LD_LIBRARY_PATH": ":".join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")])),
            THREADS: str(launch.thread_count),
            "TMPDIR": folder,
            "OPENBLAS_NUM_THREADS": "1",
        }
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", TIED_TO_PARENT, *program),
            f"--model-repository={repository.root}",
            f"--backend-config=shm-region-prefix-name={region}",
            "--model-control-mode=explicit",
            "--strict-readiness=false",
            "--disable-auto-complete-config",
            "--allow-http=false",
            "--allow-metrics=false",
            f"--grpc-address={launch.host}",
            f"--grpc-port={launch.port}",
            f"--grpc-restricted-protocol={RESTRICTED}:{ADMIN_KEY}={admin_token}",
            f"--exit-timeout-secs={STOP_GRACE_S}",
            *(f"--cuda-memory-pool-byte-size={gpu}:{GPU_POOL_BYTES}" for gpu in gpus),
            *launch.flags,
            cwd=folder,  # a model.py in the working folder would shadow the backend's
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C must reach us alone, so that replies drain first
        )
        try:
            assert janitor.stdin is not None
            janitor.stdin.write(b"%d\n" % process.pid)
            yield EmbeddedTriton(process)
        finally:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), STOP_GRACE_S)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its own session: Triton, if it hangs, and any stub it left
            await process.wait()
            for path in Path("/dev/shm").glob(f"*{region}*"):
                path.unlink(missing_ok=True)


def _lay_out_wheel(runtime: Runtime, backends: Path) -> tuple[list[str], list[str]]:
    """The wheel's command and library folders. It copies, since Triton refuses a link out of the backend directory."""
    wheel = runtime.site / "pytriton" / "tritonserver"
    shutil.copytree(wheel / "backends" / "python", backends / "python")
    shutil.copy(wheel / "python_backend_stubs" / runtime.version / "triton_python_backend_stub", backends / "python")
    for name, entry in BACKENDS.items():
        (backends / name).mkdir()
        shutil.copy(Path(__file__).parent / "backend" / entry, backends / name / "model.py")
    libraries = [str(runtime.libpython.parent), str(runtime.site / "nvidia_pytriton.libs")]
    return [str(wheel / "bin" / "tritonserver"), f"--backend-directory={backends}"], libraries


def claim(port: int) -> int:
    """Check that the port is free, so that the admin secret cannot go to another program. 0 picks one."""
    try:
        with socket.create_server(("127.0.0.1", port)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise AffectError(f"cannot use port {port} for Triton: {error.strerror}") from error
