"""Runs `affectserve serve` as a child process, for the benchmark and the tests."""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from affect_server.errors import AffectError
from affect_server.flags import environment_without_flags


@dataclass(frozen=True)
class LocalService:
    address: str
    triton_address: str
    process: subprocess.Popen[str]
    start_s: float


@contextlib.contextmanager
def local_service(repository: Path, *flags: str) -> Iterator[LocalService]:
    """The service on a free loopback port, ready for calls. Its log goes to our stderr."""
    command = [sys.executable, "-m", "affect_server", "serve", "--port=0", f"--repository={repository}", *flags]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment_without_flags()) as process:
        try:
            printed = ""
            for line in process.stdout or ():
                printed += line
                if ready := re.search(r"Triton at (\S+).*\n.*ready at (\S+)", printed):
                    break
            else:
                raise AffectError("the service did not start, for the reason above")
            yield LocalService(ready[2], ready[1], process, time.perf_counter() - started)
        finally:
            process.terminate()
