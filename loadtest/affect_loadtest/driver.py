"""The load driver that the drills and the tests share."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from affect.v1 import affect_service_pb2 as pb
from affect_server.client import AsyncClient, Options


@dataclass(frozen=True)
class Call:
    context: Sequence[str]
    options: Options = field(default_factory=Options)
    stream: bool = False
    cancel_after: int | None = None  # hang up after this many messages of the stream


@dataclass
class Outcome:
    """`response` has the whole text, even of a stream."""

    status: grpc.StatusCode = grpc.StatusCode.OK
    details: str = ""
    response: pb.GenerateResponse = field(default_factory=pb.GenerateResponse)
    message_count: int = 0
    total_s: float = 0.0


async def drive(client: AsyncClient, calls: Sequence[Call], concurrency: int) -> list[Outcome]:
    """Make each call once, `concurrency` at a time. A failed call is an outcome, not an exception."""
    gate = asyncio.Semaphore(concurrency)

    async def gated(call: Call) -> Outcome:
        async with gate:
            return await make(client, call)

    return await asyncio.gather(*map(gated, calls))


async def make(client: AsyncClient, call: Call) -> Outcome:
    outcome, started = Outcome(), time.perf_counter()
    try:
        if call.stream:
            text, messages = "", client.stream(call.context, **call.options)
            async for message in messages:
                outcome.message_count += 1
                text += message.text
                if message.finish_reason:
                    outcome.response.ParseFromString(message.SerializeToString())  # the two have the same fields
                elif outcome.message_count == call.cancel_after:
                    outcome.status = grpc.StatusCode.CANCELLED
                    await messages.aclose()
            outcome.response.text = text
        else:
            outcome.response = await client.generate(call.context, **call.options)
    except grpc.aio.AioRpcError as error:
        outcome.status, outcome.details = error.code(), error.details() or ""
    outcome.total_s = time.perf_counter() - started
    return outcome
