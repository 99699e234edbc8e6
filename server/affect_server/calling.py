"""What the commands that call a running service have in common."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message

from affect_server.access import Access
from affect_server.client import DEFAULT_SERVER
from affect_server.errors import AffectError
from affect_server.flags import flag


@dataclass(frozen=True, kw_only=True)
class CallSettings(Access):
    server: str = flag("HOST:PORT of the service", DEFAULT_SERVER)
    json: bool = flag("print each whole response as a line of JSON", False)


@dataclass(frozen=True, kw_only=True)
class PinSettings(CallSettings):
    pin: tuple[str, ...] = flag("MODEL=VERSION, for each model that must answer in a certain version", ())

    @property
    def model_versions(self) -> dict[str, int]:
        return parse_pins(self.pin)

    def options(self, kind: type) -> Any:
        """These settings as the client's options of that kind."""
        return {name: getattr(self, name) for name in kind.__annotations__}


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(PinSettings):
    temperature: float | None = flag("0 is greedy (default: 0.7)", None)
    top_p: float | None = flag("share of the probability to keep (default: 0.9)", None)
    top_k: int | None = flag("number of likeliest tokens to keep (default: all)", None)
    repetition_penalty: float | None = flag("from 1, the default, to 2", None)
    seed: int | None = flag("repeats a reply (default: random)", None)
    min_tokens: int | None = flag("the reply cannot end sooner (default: 1)", None)
    max_tokens: int | None = flag("the reply is cut here (default: the server's limit)", None)
    stop: tuple[str, ...] = flag("strings that end the reply", ())


def parse_pins(pins: Sequence[str]) -> dict[str, int]:
    pairs = [each.partition("=")[::2] for each in pins]
    if not all(number.isdecimal() for _, number in pairs):
        raise AffectError(f"--pin takes MODEL=VERSION, such as ecc_layer=2; got {' '.join(pins)}")
    return {model: int(number) for model, number in pairs}


def as_json(message: Message) -> str:
    fields = json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return json.dumps(fields, ensure_ascii=False)


@contextlib.contextmanager
def explaining_failures(server: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        hint = f" (is `affectserve serve` running at {server}?)" if error.code() == grpc.StatusCode.UNAVAILABLE else ""
        raise AffectError(f"{error.code().name}: {error.details()}{hint}") from error
    except ValueError as error:  # protobuf refuses what the wire cannot carry
        raise AffectError(f"the request cannot be sent: {error}") from error
