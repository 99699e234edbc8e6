"""Ties the users, shapes and objectives to Locust's events."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import gevent.pool
import grpc.experimental.gevent
from locust import events
from locust.runners import MasterRunner, WorkerRunner

from affect_loadtest.swarm import shapes, verdict
from affect_loadtest.swarm.options import access, add_options, scenario_of
from affect_loadtest.swarm.users import (
    ClassifyUser,
    GenerateUser,
    RetrieveUser,
    RewriteUser,
    StreamGenerateUser,
    contexts_in,
)
from affect_server.client import DEFAULT_SERVER, Client
from affect_server.errors import AffectError

__all__ = ["ClassifyUser", "GenerateUser", "RetrieveUser", "RewriteUser", "StreamGenerateUser"]
grpc.experimental.gevent.init_gevent()  # without it, a call would block every other user
# Each waiting call holds a thread of this pool. With gevent's ten, further answers would wait here and look slow.
gevent.get_hub().threadpool.maxsize = 4096
SWAP_GRACE_S = 30
logger = logging.getLogger(__name__)
problems: list[str] = []
swapping = gevent.pool.Group()


def _add_options(parser: Any) -> None:
    parser.add_argument("--planned-s", type=float, default=0, include_in_web_ui=False, help="set from --run-time")
    try:
        add_options(parser)
    except AffectError as error:
        sys.exit(f"error: {error}")


def _prepare(environment: Any, **_: Any) -> None:
    """Fail now, on whatever every user would fail on."""
    options, runner = environment.parsed_options, environment.runner
    if isinstance(runner, MasterRunner):
        _wait_for_workers(runner)
    try:
        scenario = scenario_of(environment)
        Client(environment.host or DEFAULT_SERVER, access=access()).close()
        if scenario.prompts:
            contexts_in(Path(scenario.prompts))
        if isinstance(environment.runner, WorkerRunner) or scenario.shape == "steady":
            return
        if not options.run_time:
            raise AffectError(f"--shape {scenario.shape} needs a --run-time")
    except (AffectError, OSError) as error:
        sys.exit(f"error: {error}")
    options.planned_s = options.run_time  # unlike Locust's own options, this one reaches the workers
    if scenario.shape in ("ramp", "spike"):
        environment.shape_class = shapes.Changing(scenario, options)
        environment.shape_class.runner = environment.runner


def _wait_for_workers(runner: Any) -> None:
    """A master that quits gives its workers half a second, and would miss their slowest calls. One that stops waits."""
    quit_at_once = runner.quit

    def stop_and_quit() -> None:
        runner.stop()
        quit_at_once()

    runner.quit = stop_and_quit


def _report_last_calls(environment: Any, **_: Any) -> None:
    """Before a worker says that it has stopped. After that, the master may quit without reading its report."""
    if isinstance(runner := environment.runner, WorkerRunner):
        report: dict[str, Any] = {}
        environment.events.report_to_master.fire(client_id=runner.client_id, data=report)
        runner.send_message("stats", report)


def _begin(environment: Any, **_: Any) -> None:
    problems.clear()
    if isinstance(environment.runner, WorkerRunner):
        return
    if (scenario := scenario_of(environment)).shape != "steady" and not environment.parsed_options.planned_s:
        problems.append("a shape must be given on the command line, with --run-time")
        logger.error("%s; this run is steady", problems[-1])
    elif scenario.swap:
        swapping.spawn(shapes.swap_and_roll_back, scenario, environment, problems)


def _judge(environment: Any, **_: Any) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    swapping.join(SWAP_GRACE_S)
    scenario, crashes = scenario_of(environment), [each["msg"] for each in environment.runner.exceptions.values()]
    summary = verdict.summarise(scenario, environment.stats, problems + crashes)
    for line in summary["missed"]:
        logger.error("missed: %s", line)
    if scenario.summary:
        Path(scenario.summary).write_text(json.dumps(summary, indent=2) + "\n")
    environment.process_exit_code = int(bool(summary["missed"]))


events.init_command_line_parser.add_listener(_add_options)
events.init.add_listener(_prepare)
events.test_start.add_listener(_begin)
events.test_stop.add_listener(_report_last_calls)
events.quitting.add_listener(_judge)
