"""A typed client over the generated stubs. It needs only grpcio and protobuf; failures are `grpc.RpcError`s."""

from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from affect.v1 import affect_service_pb2 as pb
from affect.v1.affect_service_pb2_grpc import AffectServiceStub

DEFAULT_SERVER = "127.0.0.1:50051"
DEFAULT_TIMEOUT_S = 60.0
Emotion = Literal["admiration", "approval", "caring", "joy", "sadness", "surprise", "neutral"]
Polarity = Literal["positive", "neutral", "negative"]
Strategy = Literal["rewrite", "rerank", "base"]
Ranker = Literal["encoder", "smn", "msn", "blend"]


class SamplingOptions(TypedDict, total=False):
    """The request's fields, as the proto describes them. None leaves one to the server."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    seed: int | None
    min_tokens: int | None
    max_tokens: int | None
    stop: str | Sequence[str] | None


class Options(SamplingOptions, total=False):
    emotion: Emotion | None
    content: str | None
    require_content: bool | None


class RetrieveOptions(SamplingOptions, total=False):
    polarity: Polarity | None
    strategy: Strategy | None
    candidates: str | Sequence[str] | None
    ranker: Ranker | None


def request_fields(context: str | Sequence[str], options: Options | RetrieveOptions) -> dict[str, Any]:
    """Keyword arguments for a request message that has a context."""
    return _fields({"context": context, **options})


def _fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments for any request message. A lone string is a list of one."""
    fields = {name: value for name, value in options.items() if value is not None}
    for name, value in fields.items():
        if name in ("context", "candidates", "stop", "texts") and isinstance(value, str):
            fields[name] = [value]
        elif name in ("emotion", "polarity", "strategy", "ranker"):
            fields[name] = f"{name}_{value}".upper()
    sampling = {name: fields.pop(name) for name in SamplingOptions.__annotations__ if name in fields}
    return fields | ({"sampling": pb.Sampling(**sampling)} if sampling else {})


def _channel_options(server: str) -> list[tuple[str, int]]:
    """gRPC would send even a loopback call to the proxy named in `https_proxy`."""
    return [("grpc.enable_http_proxy", 0)] if server.startswith(("127.", "localhost:", "[::1]:")) else []


class Client:
    def __init__(self, server: str | grpc.Channel = DEFAULT_SERVER, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        """`server` is HOST:PORT or a channel; either way the client closes it. `timeout_s` is for each call."""
        self._channel = grpc.insecure_channel(server, _channel_options(server)) if isinstance(server, str) else server
        self._stub = AffectServiceStub(self._channel)
        self._timeout_s = timeout_s

    def generate(self, context: str | Sequence[str], **options: Unpack[Options]) -> pb.GenerateResponse:
        return self._stub.Generate(pb.GenerateRequest(**request_fields(context, options)), timeout=self._timeout_s)

    def stream(self, context: str | Sequence[str], **options: Unpack[Options]) -> Generator[pb.StreamGenerateResponse]:
        """Closing the generator cancels the reply."""
        call = self._stub.StreamGenerate(
            pb.StreamGenerateRequest(**request_fields(context, options)), timeout=self._timeout_s
        )
        try:
            yield from call
        finally:
            call.cancel()

    def retrieve(self, context: str | Sequence[str], **options: Unpack[RetrieveOptions]) -> pb.RetrieveResponse:
        return self._stub.Retrieve(pb.RetrieveRequest(**request_fields(context, options)), timeout=self._timeout_s)

    def rewrite(self, text: str, polarity: Polarity, **options: Unpack[SamplingOptions]) -> pb.RewriteResponse:
        request = pb.RewriteRequest(text=text, **_fields({"polarity": polarity, **options}))
        return self._stub.Rewrite(request, timeout=self._timeout_s)

    def classify(self, texts: str | Sequence[str]) -> pb.ClassifyResponse:
        return self._stub.Classify(pb.ClassifyRequest(**_fields({"texts": texts})), timeout=self._timeout_s)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio."""

    def __init__(self, server: str | grpc.aio.Channel = DEFAULT_SERVER, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        self._channel = (
            grpc.aio.insecure_channel(server, _channel_options(server)) if isinstance(server, str) else server
        )
        self._stub = AffectServiceStub(self._channel)
        self._timeout_s = timeout_s

    async def generate(self, context: str | Sequence[str], **options: Unpack[Options]) -> pb.GenerateResponse:
        return await self._stub.Generate(
            pb.GenerateRequest(**request_fields(context, options)), timeout=self._timeout_s
        )

    async def stream(
        self, context: str | Sequence[str], **options: Unpack[Options]
    ) -> AsyncGenerator[pb.StreamGenerateResponse]:
        call = self._stub.StreamGenerate(
            pb.StreamGenerateRequest(**request_fields(context, options)), timeout=self._timeout_s
        )
        try:
            async for message in call:
                yield message
        finally:
            call.cancel()

    async def retrieve(self, context: str | Sequence[str], **options: Unpack[RetrieveOptions]) -> pb.RetrieveResponse:
        return await self._stub.Retrieve(
            pb.RetrieveRequest(**request_fields(context, options)), timeout=self._timeout_s
        )

    async def rewrite(self, text: str, polarity: Polarity, **options: Unpack[SamplingOptions]) -> pb.RewriteResponse:
        request = pb.RewriteRequest(text=text, **_fields({"polarity": polarity, **options}))
        return await self._stub.Rewrite(request, timeout=self._timeout_s)

    async def classify(self, texts: str | Sequence[str]) -> pb.ClassifyResponse:
        return await self._stub.Classify(pb.ClassifyRequest(**_fields({"texts": texts})), timeout=self._timeout_s)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
