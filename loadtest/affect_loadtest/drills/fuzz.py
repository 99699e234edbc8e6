"""Generated requests to every RPC: sensible ones, ones with odd fields, and ones with damaged bytes."""

import asyncio
import math
import random
from collections import Counter
from typing import Any

import grpc
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from affect.v1 import affect_service_pb2 as pb
from affect_loadtest.drills.rig import PATIENCE_S, STREAMS, Finding, Rig, at_least, at_most
from affect_loadtest.prompts import sentence
from affect_server.repository import MODELS

REQUESTS = 10_000
SERVICE = pb.DESCRIPTOR.services_by_name["AffectService"]
PIECES = (
    *' \n\t\0\u200b\ufeff\ufffd\u202e\u0301\x85\U0010ffff\u0130\u00df\U0001f600{("\\-',
    *"|\r\n|[SEP]|</s>|{{ name }}|%s|<b>|1.|$5|a.com|@a|:)|Dr.|I HATE IT|you idiot|awful|great|...|?!".split("|"),
    *("<|endoftext|>", "\U0001f468\u200d\U0001f467", "\u4f60\u597d\u3002", "\u0645\u0631\u062d\u0628\u0627"),
)
NUMBERS = (0, 1, -1, 2, 3, 63, 64, 65, 50_257, 2**31 - 1, -(2**31))
FRACTIONS = (0.0, -0.0, 1e-45, 1e-4, 0.5, 1.0, 2.0, 2.001, -1.0, 3e38, math.inf, math.nan)
ALLOWED = (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION)


async def run(rig: Rig) -> list[Finding]:
    requests = iter([_request(rig.rng) for _ in range(rig.scaled(REQUESTS))])
    statuses: Counter[grpc.StatusCode] = Counter()

    async def caller(channel: grpc.aio.Channel) -> None:
        for method, data in requests:
            send: Any = channel.unary_stream(f"/{SERVICE.full_name}/{method}")
            call = send(data, timeout=PATIENCE_S)
            try:
                while await call.read() is not grpc.aio.EOF:
                    pass
                statuses[await call.code()] += 1
            except grpc.aio.AioRpcError as error:
                statuses[error.code()] += 1

    async with rig.channel() as channel:
        await asyncio.gather(*(caller(channel) for _ in range(STREAMS)))
    return [
        Finding("requests", statuses.total()),
        at_least("answered", statuses[grpc.StatusCode.OK], statuses.total() // 10),
        at_most("INTERNAL or UNKNOWN", statuses[grpc.StatusCode.INTERNAL] + statuses[grpc.StatusCode.UNKNOWN], 0),
        at_most(
            "any status but an answer or the request's fault",
            statuses.total() - sum(map(statuses.__getitem__, ALLOWED)),
            0,
        ),
        at_most("failed calls to Triton", rig.service.metric("triton_errors_total"), 0),
    ]


def _request(rng: random.Random) -> tuple[str, bytes]:
    method = rng.choice(list(SERVICE.methods))
    message = GetMessageClass(method.input_type)(**_fields(method.input_type, rng, rng.choice([0.1, 0.3, 0.7])))
    data = bytearray(message.SerializeToString(deterministic=True))
    if data and rng.random() < 0.15:
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 99])] = rng.randbytes(rng.randint(0, 2))
    return method.name, bytes(data)


def _fields(kind: Any, rng: random.Random, oddness: float) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field in kind.fields:
        odd = rng.random() < oddness
        if field.name == "model_versions":
            fields[field.name] = {rng.choice([*MODELS, "matcher.smn", "", "a.b"]): rng.choice(NUMBERS)} if odd else {}
        elif field.message_type:
            fields[field.name] = _fields(field.message_type, rng, oddness / 2)
        elif field.name == "max_tokens" and not odd:
            fields[field.name] = rng.choice([1, 2, 4, 12])  # so that the drill is done in minutes
        elif field.is_repeated and (odd or field.name in ("context", "texts")):
            fields[field.name] = [_text(rng, oddness) for _ in range(rng.choice([0, 2, 3, 9, 257]) if odd else 1)]
        elif odd or field.name in ("text", "polarity", "emotion"):
            fields[field.name] = _value(field, rng, odd)
    return fields


def _value(field: Any, rng: random.Random, odd: bool) -> Any:
    match field.cpp_type:
        case FieldDescriptor.CPPTYPE_STRING:
            return _text(rng, float(odd))
        case FieldDescriptor.CPPTYPE_ENUM:
            return rng.choice([*field.enum_type.values_by_number, *([-1, 99] if odd else [])])
        case FieldDescriptor.CPPTYPE_FLOAT:
            return rng.choice(FRACTIONS)
        case FieldDescriptor.CPPTYPE_BOOL:
            return True
        case FieldDescriptor.CPPTYPE_INT64:
            return rng.choice([*NUMBERS, 2**63 - 1, -(2**63)])
    return rng.choice(NUMBERS)


def _text(rng: random.Random, oddness: float) -> str:
    if rng.random() >= oddness:
        return " ".join(sentence(rng).split()[rng.randint(0, 5) :])
    parts = [rng.choice([*PIECES, chr(rng.randrange(0xD800))]) for _ in range(rng.randint(1, 5))]
    return rng.choice(["", " "]).join(parts) * rng.choice([1] * 12 + [9, 2000])
