"""Settings dataclasses as command-line flags, each with an `AFFECTSERVE_*` variable."""

import argparse
import dataclasses
import os
import types
import typing
from typing import Any, TypeVar

from affect_server.errors import AffectError

S = TypeVar("S")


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
        if isinstance(kind, types.UnionType) or typing.get_origin(kind) is typing.Union:
            kind = typing.get_args(kind)[0]
        options: dict[str, Any] = {"help": field.metadata["help"], "default": argparse.SUPPRESS}
        if typing.get_origin(kind) is tuple:
            kind, options["nargs"] = typing.get_args(kind)[0], "+"
        if typing.get_origin(kind) is typing.Literal:
            options["choices"] = typing.get_args(kind)
        elif kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["type"] = kind
        if field.default not in (dataclasses.MISSING, None, (), "", False):
            options["help"] += f" (default: {field.default})"
        parser.add_argument(field.name if field.metadata["positional"] else _option(field.name), **options)


def parse_flags(parser: argparse.ArgumentParser, settings: type[S], arguments: list[str]) -> S:
    """Build `settings` from the command line, then the environment, then the defaults."""
    add_flags(parser, settings)
    fields = dataclasses.fields(typing.cast(Any, settings))
    inherited = [word for field in fields if not field.metadata["positional"] for word in _from_environment(field)]
    positional = any(field.metadata["positional"] for field in fields)
    values = vars(parser.parse_args([*inherited, *(["--", "-"] if positional else [])])) if inherited else {}
    values |= vars(parser.parse_args(arguments))
    for field in fields:
        if field.name not in values and field.default is dataclasses.MISSING:
            parser.error(f"{_option(field.name)} is required")
        _check_range(field, values.get(field.name))
    return settings(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from_environment(field: dataclasses.Field[Any]) -> list[str]:
    value = os.environ.get(f"AFFECTSERVE_{field.name.upper()}")
    if not value:
        return []
    if field.type is bool:
        return [_option(field.name if value.lower() in ("1", "true", "yes") else f"no_{field.name}")]
    if typing.get_origin(field.type) is tuple:
        return [_option(field.name), *value.split(",")]
    return [f"{_option(field.name)}={value}"]


def _check_range(field: dataclasses.Field[Any], given: Any) -> None:
    low, high = field.metadata["range"]
    for value in given if isinstance(given, list) else [] if given is None else [given]:
        if low is not None and not value >= low:
            raise AffectError(f"{_option(field.name)} must be at least {low}; got {value}")
        if high is not None and not value <= high:
            raise AffectError(f"{_option(field.name)} must be at most {high}; got {value}")
