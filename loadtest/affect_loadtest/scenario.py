"""What a load test does and must achieve. Locust and `affectserve loadtest` take the same settings."""

import re
import typing
from dataclasses import dataclass
from typing import Literal, NamedTuple

from affect_server.errors import AffectError
from affect_server.flags import flag

Shape = Literal["steady", "ramp", "spike", "soak", "swap"]
Rpc = Literal["Generate", "StreamGenerate", "Retrieve", "Rewrite", "Classify"]
FIRST_TOKEN, INTER_TOKEN, PAUSE = "first-token", "inter-token", "longest-pause"
ALL = "Aggregated"
FIRST_TENTH, LAST_TENTH = "first-tenth", "last-tenth"
ROWS = (*typing.get_args(Rpc), FIRST_TOKEN, INTER_TOKEN, PAUSE, FIRST_TENTH, LAST_TENTH, ALL)
SPIKE = 4


@dataclass(frozen=True, kw_only=True)
class Scenario:
    prompts: str | None = flag("table or text file of contexts, with a turn on each line of a cell", None)
    user_rate: float = flag("calls a second from each user, answered or not; at 0, each waits and thinks", 0.0, low=0)
    think_s: float = flag("mean pause between a waiting user's calls", 1.0, low=0)
    deadline_s: float = flag("of each call", 30.0, low=0.001)
    shape: Shape = flag("how the number of users changes over the run", "steady")
    swap: str | None = flag("for the swap shape: MODEL=VERSION, to publish and then roll back", None)
    repository: str = flag("the service's model repository, for its admin secret", "model_repository")
    objectives: tuple[str, ...] = flag("limits in ms, such as p95=2000 for all calls or first-token:p99=500", ())
    max_failure_share: float = flag("of all calls", 0.0, low=0, high=1)
    summary: str | None = flag("JSON file for the figures and the objectives that were missed", None)

    def __post_init__(self) -> None:
        self.limits()
        if (self.shape == "swap") != bool(self.swap) or not re.fullmatch(r"\w+=\d+|", self.swap or ""):
            raise AffectError("--shape swap and --swap MODEL=VERSION go together")

    def limits(self) -> list[Objective]:
        found = []
        for text in self.objectives:
            match = re.fullmatch(r"(?:([\w-]+):)?p(\d\d?(?:\.\d+)?|100)=(\d+(?:\.\d+)?)", text)
            if not match or (match[1] or ALL) not in ROWS:
                raise AffectError(f"an objective is [ROW:]pNN=MS, with a row among {', '.join(ROWS)}; got {text}")
            found.append(Objective(match[1] or ALL, float(match[2]), float(match[3])))
        return found


class Objective(NamedTuple):
    row: str
    percentile: float
    limit_ms: float


def load_at(shape: Shape, progress: float) -> float:
    """The multiple of the stated number of users, at this share of the run."""
    return {"ramp": progress, "spike": SPIKE if 0.4 <= progress < 0.6 else 1}.get(shape, 1)
