"""How the load changes over a run, and the swap in the middle of one."""

import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gevent
import grpc
from locust import LoadTestShape

from affect.v1 import admin_service_pb2 as pb
from affect_loadtest.scenario import SPIKE, Scenario, load_at
from affect_loadtest.swarm.options import access
from affect_server.client import DEFAULT_SERVER, AdminClient
from affect_server.errors import AffectError
from affect_server.repository import Repository


class Changing(LoadTestShape):
    use_common_options = True

    def __init__(self, scenario: Scenario, options: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scenario, self._options = scenario, options

    def tick(self) -> tuple[int, float] | None:
        users, progress = (
            self._options.num_users or 1,
            (time.perf_counter() - self.start_time) / self._options.planned_s,
        )
        return (math.ceil(users * load_at(self._scenario.shape, progress)), SPIKE * users) if progress < 1 else None


def swap_and_roll_back(scenario: Scenario, environment: Any, problems: list[str]) -> None:
    """At a third of the run and at two thirds. Each step is among the `problems` until it has been done."""
    model, _, version = str(scenario.swap).partition("=")
    third_s, began = environment.parsed_options.planned_s / 3, time.perf_counter()
    problems += ["the rollback was not done", "the publishing was not done"]
    try:
        secret, _ = Repository(Path(scenario.repository)).admin_secret(create=False)
        with AdminClient(environment.host or DEFAULT_SERVER, secret, access=access()) as admin:
            states = {each.version: each.state for each in admin.list_models().versions if each.model == model}
            if states.get(int(version)) == pb.VERSION_STATE_SERVING or pb.VERSION_STATE_CANARY in states.values():
                raise AffectError(f"{model} {version} serves already, or has a canary beside it")
            steps: dict[str, Callable[[], object]] = {
                "publish": functools.partial(admin.publish, {model: int(version)}),
                "rollback": functools.partial(admin.roll_back, model),
            }
            for at, (name, step) in enumerate(steps.items(), 1):
                gevent.sleep(max(began + at * third_s - time.perf_counter(), 0))
                started = time.perf_counter()
                step()
                environment.stats.get(name, "admin").log(1000 * (time.perf_counter() - started), 0)
                problems.pop()
    except (grpc.RpcError, AffectError) as error:
        problems[-1] += f": {error.details() if isinstance(error, grpc.RpcError) else error}"
