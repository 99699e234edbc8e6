"""`affectserve loadtest`: runs Locust, once or in a sweep of rates, and writes the reports."""

import contextlib
import dataclasses
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from affect_loadtest.local import local_service
from affect_loadtest.rates import highest_passing, next_rate
from affect_loadtest.report import Run, write_report
from affect_loadtest.scenario import Rpc, Scenario
from affect_server.access import Access
from affect_server.errors import AffectError
from affect_server.flags import as_variables, environment_without_flags, flag
from affect_server.repository import Repository

LOCUSTFILE = Path(__file__).parent / "swarm" / "locustfile.py"


@dataclass(frozen=True, kw_only=True)
class LoadtestSettings(Access, Scenario):
    server: str | None = flag("HOST:PORT of the service (default: start one on --repository)", None)
    rpcs: tuple[Rpc, ...] = flag("which to call (default: a mix of all)", ())
    users: int = flag("how many call; 10 make the whole mix", 10, low=1)
    rate: float | None = flag("calls a second from all users together, answered or not", None, low=0.01)
    duration_s: int = flag("of a run", 60, low=1)
    sweep: bool = flag("find the highest --rate that meets the objectives, starting from that one or from 2", False)
    processes: int = flag("Locust workers, for when one process cannot call fast enough", 1, low=1)
    out: Path = flag("folder for the reports", Path("loadtest-report"))


def loadtest(settings: LoadtestSettings) -> None:
    if settings.sweep and not (settings.objectives and settings.shape == "steady"):
        raise AffectError("--sweep needs --objectives, and the steady shape")
    settings.out.mkdir(parents=True, exist_ok=True)
    runs: list[Run] = []
    with contextlib.ExitStack() as stack:
        server = settings.server or stack.enter_context(local_service(Path(settings.repository))).address

        def passes(rate: float | None) -> bool:
            runs.append(run := _run(settings, server, rate))
            write_report(settings.out, runs)  # after each, so that an interrupted sweep keeps what it has
            print(f"{run.name}: {'; '.join(run.missed) or 'met its objectives'}", flush=True)
            return not run.missed

        if settings.sweep:
            passed: dict[float, bool] = {}
            while rate := next_rate(passed, settings.rate or 2):
                passed[rate] = passes(rate)
            best = highest_passing(passed)
            print(f"the highest rate that met the objectives: {best:g} calls a second" if best else "no rate met them")
        else:
            best = passes(settings.rate)
    print(f"the report is {settings.out / 'report.html'}")
    if not best:
        raise AffectError("the objectives were missed")


def _run(settings: LoadtestSettings, server: str, rate: float | None) -> Run:
    name = f"rate-{rate:g}" if rate else settings.shape
    (folder := settings.out / name).mkdir(exist_ok=True)
    (summary := folder / "summary.json").unlink(missing_ok=True)
    own = dataclasses.replace(
        settings, summary=str(summary), user_rate=rate / settings.users if rate else settings.user_rate
    )
    environment = environment_without_flags() | as_variables(own, Scenario) | as_variables(own, Access)
    if settings.swap and settings.server:
        environment["AFFECTSERVE_ADMIN_TOKEN"], _ = Repository(Path(settings.repository)).admin_secret(create=False)
    command = [
        *(
            sys.executable,
            "-m",
            "locust",
            f"--locustfile={LOCUSTFILE}",
            f"--host={server}",
            "--headless",
            "--csv-full-history",
        ),
        *(f"--users={settings.users}", f"--spawn-rate={100 * settings.users}", f"--run-time={settings.duration_s}"),
        *(f"--csv={folder / 'locust'}", f"--html={folder / 'locust.html'}", "--only-summary", "--loglevel=WARNING"),
        *([f"--processes={settings.processes}"] if settings.processes > 1 else []),
        *(f"{rpc}User" for rpc in settings.rpcs),
    ]
    subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=False)
    if not summary.exists():
        raise AffectError("Locust did not finish, for the reason above")
    return Run(name, folder, **json.loads(summary.read_text()))
