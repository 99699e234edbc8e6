"""`affectserve drill`: swaps, faults, cancels, overload and odd requests, against a private copy of the service."""

import asyncio
import dataclasses
import json
import random
import shutil
import tempfile
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from affect_loadtest.drills import cancels, fuzz, kills, overload, swaps
from affect_loadtest.drills.rig import Finding, Rig
from affect_loadtest.local import local_service
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.repository import Repository

Drill = Literal["swaps", "kills", "cancels", "overload", "fuzz"]
DRILLS = {"swaps": swaps.run, "kills": kills.run, "cancels": cancels.run, "overload": overload.run, "fuzz": fuzz.run}


@dataclass(frozen=True, kw_only=True)
class DrillSettings:
    drills: tuple[Drill, ...] = flag("which to run (default: all)", ())
    repository: Path = flag("Triton model repository; it is copied, and left as it is", Path("model_repository"))
    scale: float = flag("of each drill's size", 1.0, low=0.01, high=100)
    seed: int = flag("seed for the requests", 0)
    log: Path = flag("file to add the service's log to", Path("drill.log"))
    json: bool = flag("print a line of JSON for each finding instead of a table", False)


def drill(settings: DrillSettings) -> None:
    failed: list[Finding] = []
    with tempfile.TemporaryDirectory(prefix="affectserve-drill-") as folder:
        repository = Repository(Path(folder) / "repository")
        if settings.repository.exists():
            shutil.copytree(settings.repository, repository.root, ignore=shutil.ignore_patterns("admin-token", "*.log"))
        if not settings.json:
            print("| Drill | Finding | Measured | Must be | Passed |\n|---|---|---|---|---|", flush=True)
        for name in settings.drills or typing.get_args(Drill):
            with settings.log.open("a") as log, local_service(repository.root, "--log-level=info", log=log) as service:
                rig = Rig(service, repository, random.Random(settings.seed), settings.scale)
                findings = asyncio.run(DRILLS[name](rig))
            for each in findings:
                cells = (
                    name,
                    each.name,
                    f"{each.value:.6g}",
                    each.bound,
                    "" if not each.bound else "yes" if each.passed else "NO",
                )
                line = (
                    json.dumps({"drill": name} | dataclasses.asdict(each))
                    if settings.json
                    else f"| {' | '.join(cells)} |"
                )
                print(line, flush=True)
            failed += [each for each in findings if not each.passed]
    if failed:
        raise AffectError(f"not as it must be: {'; '.join(each.name for each in failed)}")
