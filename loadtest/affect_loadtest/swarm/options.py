"""The scenario as Locust's own options, which its web UI shows and its workers receive."""

import argparse
import dataclasses
from typing import Any

from affect_loadtest.scenario import Scenario
from affect_server.access import Access
from affect_server.flags import add_flags, check_ranges, parse_flags


def add_options(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Scenario)
    defaults = dataclasses.asdict(parse_flags(argparse.ArgumentParser(), Scenario, []))
    parser.set_defaults(**defaults | {"objectives": list(defaults["objectives"])})


def scenario_of(environment: Any) -> Scenario:
    values = {field.name: getattr(environment.parsed_options, field.name) for field in dataclasses.fields(Scenario)}
    check_ranges(Scenario, values)
    return Scenario(**values)


def access() -> Access:
    """From variables alone: an option would put the key on the web page, and send it to the workers in plain text."""
    return parse_flags(argparse.ArgumentParser(), Access, [])
