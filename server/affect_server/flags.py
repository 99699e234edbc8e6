"""Settings dataclasses as command-line flags, each with an `AFFECTSERVE_*` variable."""

import argparse
import dataclasses
import os
import types
import typing
from configparser import ConfigParser
from typing import Any

from affect_server.errors import AffectError

PREFIX = "AFFECTSERVE_"


def flag(
    text: str,
    default: Any = dataclasses.MISSING,
    *,
    low: float | None = None,
    high: float | None = None,
    positional: bool = False,
) -> Any:
    """Declare a settings field with its help text and inclusive range."""
    return dataclasses.field(default=default, metadata={"help": text, "range": (low, high), "positional": positional})


def add_flags(parser: argparse.ArgumentParser, settings: type) -> None:
    """Add one flag for each field. A tuple's variable separates its items with commas."""
    for field in dataclasses.fields(settings):
        kind: Any = field.type
        if isinstance(kind, types.UnionType):
            kind = typing.get_args(kind)[0]
        options: dict[str, Any] = {"help": field.metadata["help"], "default": argparse.SUPPRESS}
        if typing.get_origin(kind) is tuple:
            kind = typing.get_args(kind)[0]
            options |= {"nargs": "+", "action": "extend"}
        if typing.get_origin(kind) is typing.Literal:
            options["choices"] = typing.get_args(kind)
        elif kind is bool:
            options["action"] = "store_true" if field.name.startswith("no_") else argparse.BooleanOptionalAction
        else:
            options["type"] = kind
        if field.default not in (dataclasses.MISSING, None, (), "", False):
            options["help"] += f" (default: {field.default})"
        if field.metadata["positional"] and field.default is None:
            options |= {"nargs": "?", "default": None}
        parser.add_argument(field.name if field.metadata["positional"] else _option(field.name), **options)


def parse_flags[S](parser: argparse.ArgumentParser, settings: type[S], arguments: list[str]) -> S:
    """Build `settings` from the command line, then the environment, then the defaults."""
    add_flags(parser, settings)
    fields = dataclasses.fields(typing.cast(Any, settings))
    values = vars(parser.parse_args(arguments))
    turn = ["--", "-"] if any(field.metadata["positional"] for field in fields) else []  # stands for the first
    parser.exit_on_error = False
    for field in fields:
        variable = PREFIX + field.name.upper()
        if field.name not in values and (text := os.environ.get(variable)):
            try:
                values[field.name] = (
                    _truth(text)
                    if field.type is bool
                    else getattr(parser.parse_args([*_as_arguments(field, text), *turn]), field.name)
                )
            except argparse.ArgumentError as error:
                raise AffectError(f"{variable}: {error.message}") from error
        if field.name not in values and field.default is dataclasses.MISSING:
            raise AffectError(f"{_option(field.name)} is required")
    check_ranges(settings, values)
    return settings(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})


def check_ranges(settings: type, values: dict[str, Any]) -> None:
    for field in dataclasses.fields(settings):
        _check_range(field, values.get(field.name))


def as_variables(values: object, settings: type) -> dict[str, str]:
    """Those of the values that `settings` has, for a child process."""
    own = {field.name: getattr(values, field.name) for field in dataclasses.fields(settings)}
    return {
        PREFIX + name.upper(): ",".join(value) if isinstance(value, tuple) else str(value)
        for name, value in own.items()
        if value is not None
    }


def environment_without_flags() -> dict[str, str]:
    """For a child `affectserve` that must do just what its command line says."""
    return {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _truth(value: str) -> bool:
    if (truth := ConfigParser.BOOLEAN_STATES.get(value.lower())) is None:
        raise argparse.ArgumentError(None, f"expected true or false; got {value}")
    return truth


def _as_arguments(field: dataclasses.Field[Any], value: str) -> list[str]:
    if typing.get_origin(field.type) is tuple:
        return [f"{_option(field.name)}={item}" for item in value.split(",")]
    return [f"{_option(field.name)}={value}"]


def _check_range(field: dataclasses.Field[Any], given: Any) -> None:
    low, high = field.metadata["range"]
    for value in given if isinstance(given, list) else [] if given is None else [given]:
        if low is not None and not value >= low:
            raise AffectError(f"{_option(field.name)} must be at least {low}; got {value}")
        if high is not None and not value <= high:
            raise AffectError(f"{_option(field.name)} must be at most {high}; got {value}")
