"""Metrics, traces and logs. None of them is ever given a conversation's text or a secret."""

import contextlib
import contextvars
import logging
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import prometheus_client
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import Counter, Gauge, Histogram
from pythonjsonlogger.json import JsonFormatter

from affect_server.errors import AffectError
from affect_server.flags import flag

SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
BY_VERSION = ("model", "version")


def _seconds(name: str, text: str, labels: tuple[str, ...]) -> Histogram:
    return Histogram(f"affectserve_{name}_seconds", text, labels, buckets=SECONDS)


CALLS = Counter("affectserve_calls", "Calls that ended", ("rpc", "code"))
CALL_SECONDS = _seconds("call", "Total time of calls that succeeded", ("rpc",))
MODEL_CALLS = Counter("affectserve_model_calls", "Calls, under each version they had", ("rpc", *BY_VERSION, "code"))
MODEL_CALL_SECONDS = _seconds("model_call", "Total time, under each version", ("rpc", *BY_VERSION))
QUEUE_SECONDS = _seconds("queue", "From a reply's arrival to its first step", BY_VERSION)
FIRST_TOKEN_SECONDS = _seconds("first_token", "From a reply's arrival to its first token", BY_VERSION)
FIRST_TEXT_SECONDS = _seconds("first_text", "From a stream's arrival to its first screened text", BY_VERSION)
INTER_TOKEN_SECONDS = _seconds("inter_token", "A reply's mean time for each later token", BY_VERSION)
BATCH_SIZE = Histogram(
    "affectserve_batch_size", "Replies or texts in a call to Triton", BY_VERSION, buckets=[2**n for n in range(9)]
)
CACHE_SLOTS = Gauge("affectserve_cache_slots", "Replies that the KV cache holds, of all orchestrators", BY_VERSION)
UNDER_WAY = Gauge("affectserve_calls_under_way", "Calls admitted and not yet done", ("lane",))
QUEUE_DEPTH = Gauge("affectserve_queue_depth", "Calls admitted beyond those that can run at once", ("lane",))
RETRIEVALS = Counter("affectserve_retrievals", "Retrieve calls, by the retriever's version", (*BY_VERSION, "outcome"))
REWRITES = Counter("affectserve_rewrites", "Texts to rewrite, by the generator's version", (*BY_VERSION, "outcome"))
FLAGGED = Counter("affectserve_flagged", "Replies and candidates held back", (*BY_VERSION, "kind"))
TRAFFIC_SHARE = Gauge("affectserve_traffic_share", "Share of new calls that a version gets", BY_VERSION)
TRIALS = Counter("affectserve_trials", "Versions that this orchestrator tried", ("model", "outcome"))
TRITON_ERRORS = Counter("affectserve_triton_errors", "Failed calls to Triton, retried or not", BY_VERSION)
RESTARTS = Counter("affectserve_restarts", "Restarts of a model's process, or of the embedded Triton", ("model",))
TRITON_UP = Gauge("affectserve_triton_up", "1 while this Triton answers", ("triton",))
SERVING = Gauge("affectserve_serving", "1 while health is SERVING")
tracer = trace.get_tracer("affectserve")


@dataclass(frozen=True, kw_only=True)
class TelemetrySettings:
    metrics_port: int | None = flag("port for Prometheus, on --host; 0 picks a free one", None, low=0, high=65535)
    otlp_endpoint: str | None = flag("URL of an OpenTelemetry collector's gRPC port, for traces", None)
    log_level: Literal["info", "warning", "error"] = flag("at info, each call has a line", "info")


@dataclass
class Call:
    id: str
    versions: dict[str, str] = field(default_factory=dict)  # each unit's label


CALL: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


class _Formatter(JsonFormatter):
    def add_fields(self, log_data: dict[str, Any], record: logging.LogRecord, message_dict: dict[str, Any]) -> None:
        super().add_fields(log_data, record, message_dict)
        if call := CALL.get(None):
            log_data["request_id"] = call.id
        if (span := trace.get_current_span().get_span_context()).is_valid:
            log_data["trace_id"] = trace.format_trace_id(span.trace_id)

    def formatException(self, ei: Any) -> str:
        """Where and of what type. The message could quote a caller's text."""
        return "".join(traceback.format_tb(ei[2])) + str(ei[0].__name__)


@contextlib.contextmanager
def exporting(settings: TelemetrySettings, host: str) -> Iterator[int | None]:
    """Set up all three for this process. Gives the metrics' port."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(levelname)s %(message)s", rename_fields={"levelname": "level"}, timestamp=True))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler])
    with contextlib.ExitStack() as stack:
        if settings.otlp_endpoint:
            provider = TracerProvider(resource=Resource.create({"service.name": "affectserve"}), shutdown_on_exit=False)
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(settings.otlp_endpoint, timeout=2)))
            trace.set_tracer_provider(provider)
            stack.callback(provider.shutdown)
        port = None
        if settings.metrics_port is not None:
            prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
            try:
                port = prometheus_client.start_http_server(settings.metrics_port, host)[0].server_port
            except OSError as error:
                raise AffectError(f"cannot use --metrics-port {settings.metrics_port}: {error.strerror}") from error
        yield port


def stage(name: str, **options: Any) -> contextlib.AbstractContextManager[trace.Span]:
    """A span. An exception's message is kept out of it."""
    return tracer.start_as_current_span(name, record_exception=False, set_status_on_exception=False, **options)


def past_stages(spans: Mapping[str, tuple[float, float]]) -> None:
    """Spans that are over, each with its start and end by `time.monotonic`."""
    if trace.get_current_span().is_recording():
        offset = time.time() - time.monotonic()
        for name, (start, end) in spans.items():
            tracer.start_span(name, start_time=int((start + offset) * 1e9)).end(int((end + offset) * 1e9))
