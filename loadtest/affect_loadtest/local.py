"""Runs `affectserve serve` as a child process, for the benchmark and the tests."""

import contextlib
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil
from prometheus_client.parser import text_string_to_metric_families

from affect_server.errors import AffectError
from affect_server.flags import environment_without_flags


@dataclass(frozen=True)
class LocalService:
    address: str
    triton_address: str
    process: subprocess.Popen[str]
    start_s: float
    metrics_url: str
    repository: Path

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.metrics_url, timeout=10) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == f"affectserve_{name}")
        return float(sum(sample.value for sample in samples if labels.items() <= sample.labels.items()))

    def triton_processes(self) -> list[psutil.Process]:
        """The embedded Triton, and then its stubs."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def pss_bytes(self) -> int:
        """Summed over all its processes."""
        total = 0
        for process in (psutil.Process(self.process.pid), *self.triton_processes()):
            with contextlib.suppress(psutil.NoSuchProcess):  # a retired version's
                total += process.memory_full_info().pss
        return total


@contextlib.contextmanager
def local_service(repository: Path, *flags: str, log: IO[str] | None = None) -> Iterator[LocalService]:
    """The service on a free loopback port, ready for calls. Its warnings go to `log`, or to our stderr."""
    own = "--port=0", "--metrics-port=0", "--log-level=warning", f"--repository={repository}"
    command = [sys.executable, "-m", "affect_server", "serve", *own, *flags]
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment_without_flags()
    ) as process:
        try:
            printed = ""
            for line in process.stdout or ():
                printed += line
                if ready := re.search(r"Metrics are at (\S+)\nTriton at (\S+).*\n.*ready at (\S+)", printed):
                    break
            else:
                raise AffectError(f"the service did not start, for the reason {f'in {log.name}' if log else 'above'}")
            yield LocalService(ready[3], ready[2], process, time.perf_counter() - started, ready[1], repository)
        finally:
            process.terminate()
