"""What happens around every call: its secret is checked, its errors become statuses, and it is counted and logged."""

import asyncio
import functools
import logging
import math
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from opentelemetry import propagate, trace

from affect_server import errors, telemetry
from affect_server.access import ADMIN_HEADER
from affect_server.security import Secrets

Context = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode
ID_HEADER = "x-request-id"
RETRY_HEADER = "grpc-retry-pushback-ms"
CODES = {
    errors.InvalidRequestError: Code.INVALID_ARGUMENT,
    errors.OverloadedError: Code.RESOURCE_EXHAUSTED,
    errors.NotServedError: Code.UNIMPLEMENTED,
    errors.NotLiveError: Code.FAILED_PRECONDITION,
    errors.RefusedError: Code.FAILED_PRECONDITION,
    errors.UnauthenticatedError: Code.UNAUTHENTICATED,
}
NEARLY_DUE_S = 0.02  # a client hangs up at its own deadline, a moment before ours
MAX_DETAILS = 2000  # gRPC fails a call whose headers are too long
logger = logging.getLogger(__name__)


class Edge(grpc.aio.ServerInterceptor):
    """Health and reflection pass untouched."""

    def __init__(self, api_keys: Secrets | None, admin_token: str) -> None:
        self.call_count = 0
        self._api_keys, self._admin = api_keys, Secrets([admin_token])

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        if not handler or not details.method.startswith("/affect."):
            return handler
        headers = dict(details.invocation_metadata or ())
        service, _, rpc = details.method.rpartition("/")
        admin = service.endswith("AdminService")

        async def answer(data: Any, context: Context) -> Any:
            if refusal:
                raise errors.UnauthenticatedError(refusal)
            try:
                request = handler.request_deserializer(data)
            except DecodeError as error:
                raise errors.InvalidRequestError("the request is not a valid message, with text in UTF-8") from error
            return await (handler.unary_unary or handler.unary_stream)(request, context)

        call = functools.partial(self._call, rpc, headers, admin, answer)
        if refusal := self._refusal(admin, headers):
            return grpc.stream_unary_rpc_method_handler(call)  # so that the message is never read
        kind = grpc.unary_stream_rpc_method_handler if handler.unary_stream else grpc.unary_unary_rpc_method_handler
        return kind(call, None, handler.response_serializer)

    def _refusal(self, admin: bool, headers: dict[str, str]) -> str:
        if admin:
            return "" if headers.get(ADMIN_HEADER, "") in self._admin else f"{ADMIN_HEADER} must be the admin secret"
        scheme, _, key = headers.get("authorization", "").partition(" ")
        allowed = self._api_keys is None or (scheme.lower() == "bearer" and key in self._api_keys)
        return "" if allowed else "the header authorization must be Bearer and a valid API key"

    async def _call(
        self,
        rpc: str,
        headers: dict[str, str],
        admin: bool,
        answer: Callable[[Any, Context], Awaitable[Any]],
        data: Any,
        context: Context,
    ) -> Any:
        given, started, code = headers.get(ID_HEADER, ""), time.monotonic(), Code.OK
        call = telemetry.Call(given if re.fullmatch(r"[\w.:-]{1,64}", given, re.ASCII) else secrets.token_hex(8))
        telemetry.CALL.set(call)
        trailers: tuple[tuple[str, str], ...] = ((ID_HEADER, call.id),)
        context.set_trailing_metadata(trailers)  # not a header, which would forbid the client's retries
        self.call_count += 1
        # This header alone: OpenTelemetry would log any other of its own that is malformed.
        parent = propagate.extract({"traceparent": headers["traceparent"]}) if "traceparent" in headers else None
        with telemetry.stage(rpc, context=parent, kind=trace.SpanKind.SERVER) as span:
            try:
                if context.time_remaining() == 0:
                    code, details = Code.DEADLINE_EXCEEDED, "the deadline had passed"
                else:
                    return await answer(data, context)
            except asyncio.CancelledError, grpc.aio.BaseError:
                due = (remaining := context.time_remaining()) is not None and remaining < NEARLY_DUE_S
                code, details = Code.DEADLINE_EXCEEDED if due else Code.CANCELLED, "the call was broken off"
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
            except Exception as error:
                code, details = _status(error, admin)
                if isinstance(error, errors.OverloadedError):
                    in_time = error.retry_after_ms < 1000 * (context.time_remaining() or math.inf)
                    trailers += ((RETRY_HEADER, str(error.retry_after_ms if in_time else -1)),)  # -1: do not retry
            finally:
                self.call_count -= 1
                _record(rpc, call, code, time.monotonic() - started, span)
        return await context.abort(code, details[:MAX_DETAILS], trailers)


def _status(error: Exception, admin: bool) -> tuple[grpc.StatusCode, str]:
    if type(error) in CODES:
        return CODES[type(error)], str(error)
    if isinstance(error, errors.AffectError | OSError):
        logger.warning("a call failed: %s", error)  # it can hold paths and addresses, so only an admin is told
        return Code.UNAVAILABLE, str(error) if admin else "the models in Triton are not answering; retry shortly"
    logger.error("a call failed unexpectedly", exc_info=error)
    return Code.INTERNAL, "the service failed; its log has the cause under this call's x-request-id"


def _record(rpc: str, call: telemetry.Call, code: grpc.StatusCode, seconds: float, span: trace.Span) -> None:
    telemetry.CALLS.labels(rpc, code.name).inc()
    for labels in call.versions.items():
        telemetry.MODEL_CALLS.labels(rpc, *labels, code.name).inc()
    if code == Code.OK:
        telemetry.CALL_SECONDS.labels(rpc).observe(seconds)
        for labels in call.versions.items():
            telemetry.MODEL_CALL_SECONDS.labels(rpc, *labels).observe(seconds)
    else:
        span.set_status(trace.StatusCode.ERROR, code.name)
    versions = {f"version.{unit}": version for unit, version in call.versions.items()}
    span.set_attributes({"rpc.system": "grpc", "request_id": call.id, **versions})
    logger.info(
        "call", extra={"rpc": rpc, "code": code.name, "ms": round(1000 * seconds, 1), "versions": call.versions}
    )
