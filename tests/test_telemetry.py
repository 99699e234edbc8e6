"""Metrics, traces and logs, and what they must not hold."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from affect.v1 import affect_service_pb2 as pb
from affect.v1.affect_service_pb2_grpc import AffectServiceStub
from affect_loadtest.local import local_service
from affect_server.access import Access
from affect_server.client import Client
from affect_server.repository import Repository
from checks import eventually

PRIVATE, KEY, TRACE = "Zanzibar", "a-key-for-the-telemetry-test", "ab" * 16


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_metrics_go_by_version(service, client):
    eccrg = {"model": "eccrg", "version": "1.1.1"}
    timed = "queue_seconds", "first_token_seconds", "first_text_seconds", "inter_token_seconds", "model_call_seconds"
    series = [
        *((f"{name}_count", eccrg) for name in timed),
        ("model_calls_total", eccrg | {"code": "INVALID_ARGUMENT"}),
        ("retrievals_total", {"version": "2", "outcome": "rewritten"}),
        ("rewrites_total", {"model": "affective_generator", "version": "1", "outcome": "rewritten"}),
        ("call_seconds_count", {"rpc": "Retrieve"}),
    ]
    before = [service.metric(name, **labels) for name, labels in series]
    list(client.stream("hi", min_tokens=8))
    with pytest.raises(grpc.RpcError):
        client.generate("")
    client.retrieve("Tell me about the soup.", polarity="positive", seed=0)
    eventually(lambda: [service.metric(name, **labels) - 1 for name, labels in series] == before)
    assert service.metric("batch_size_sum", model="affective_generator") > service.metric(
        "batch_size_count", model="affective_generator"
    )
    assert service.metric("serving") == service.metric("traffic_share", **eccrg) == 1


def test_logs_and_traces_follow_a_call_and_hold_no_text_or_secret(settled, tmp_path, capfd):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    endpoint = f"--otlp-endpoint=http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    (tmp_path / "keys").write_text(KEY)
    with local_service(settled, endpoint, "--log-level=info", f"--api-key-file={tmp_path / 'keys'}") as service:
        with grpc.insecure_channel(service.address) as channel:
            headers = {
                "authorization": f"Bearer {KEY}",
                "x-request-id": "mine-1",
                "traceparent": f"00-{TRACE}-{'cd' * 8}-01",
            }
            request = pb.GenerateRequest(context=[PRIVATE], content=PRIVATE, require_content=True)
            _, call = AffectServiceStub(channel).Generate.with_call(request, metadata=list(headers.items()))
            assert dict(call.trailing_metadata())["x-request-id"] == "mine-1"
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                channel.unary_unary("/affect.v1.AffectService/Classify")(
                    b"\n\x09Zanzibar\xff", metadata=list(headers.items())[:1]
                )
        with Client(service.address, access=Access(api_key=KEY)) as client:
            client.retrieve(PRIVATE, candidates=["The soup was awful.", f"{PRIVATE} was awful."], polarity="positive")
            client.retrieve(PRIVATE)
            with pytest.raises(grpc.RpcError):
                client.rewrite(f"{PRIVATE} " * 300, "positive")
        with Client(service.address, access=Access(api_key=KEY + "!")) as client, pytest.raises(grpc.RpcError):
            client.classify(PRIVATE)
    server.stop(0)
    logged = capfd.readouterr().err
    calls = [line for line in map(json.loads, logged.splitlines()) if line["message"] == "call"]
    assert [line["code"] for line in calls] == [
        "OK",
        "INVALID_ARGUMENT",
        "OK",
        "OK",
        "INVALID_ARGUMENT",
        "UNAUTHENTICATED",
    ]
    assert (calls[0]["request_id"], calls[0]["trace_id"], calls[0]["versions"]["eccrg"]) == ("mine-1", TRACE, "1.1.1")
    assert len({line["request_id"] for line in calls}) == len(calls)
    stages = {span.name for span in collector.spans if span.trace_id.hex() == TRACE}
    assert stages == {"Generate", "validate", "queue", "prefill", "decode", "screen"}
    retrieving = {"recall", "encode", "match", "rewrite", "delete", "generate", "discriminate", "fluency"}
    assert retrieving <= {span.name for span in collector.spans}
    everything = logged + str(collector.spans) + (settled / ".affectserve" / "triton.log").read_text()
    assert not [each for each in (PRIVATE, "soup", KEY, Repository(settled).admin_secret()[0]) if each in everything]
