"""A typed client over the generated stubs. It needs only grpcio and protobuf; failures are `grpc.RpcError`s."""

from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from affect.v1 import admin_service_pb2 as admin_pb
from affect.v1 import affect_service_pb2 as pb
from affect.v1.admin_service_pb2_grpc import AdminServiceStub
from affect.v1.affect_service_pb2_grpc import AffectServiceStub
from affect_server.access import Access

DEFAULT_SERVER = "127.0.0.1:50051"
DEFAULT_TIMEOUT_S = 60.0
ADMIN_TIMEOUT_S = 600.0
OPEN = Access()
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


class RewriteOptions(SamplingOptions, total=False):
    model_versions: Mapping[str, int] | None


class Options(RewriteOptions, total=False):
    emotion: Emotion | str | None  # or any other that the served model was trained with
    control_strength: float | None
    best_of: int | None
    content: str | None
    require_content: bool | None


class RetrieveOptions(RewriteOptions, total=False):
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
    if "emotion" in fields and f"EMOTION_{fields['emotion']}".upper() not in pb.Emotion.DESCRIPTOR.values_by_name:
        fields["emotion_name"] = fields.pop("emotion")
    for name, value in fields.items():
        if name in ("context", "candidates", "stop", "texts") and isinstance(value, str):
            fields[name] = [value]
        elif name in ("emotion", "polarity", "strategy", "ranker"):
            fields[name] = f"{name}_{value}".upper()
    sampling = {name: fields.pop(name) for name in SamplingOptions.__annotations__ if name in fields}
    return fields | ({"sampling": pb.Sampling(**sampling)} if sampling else {})


class _Connection:
    def __init__(self, server: str | grpc.Channel, access: Access, retry: bool) -> None:
        self._channel: grpc.Channel = access.channel(grpc, server, retry) if isinstance(server, str) else server

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client(_Connection):
    def __init__(
        self,
        server: str | grpc.Channel = DEFAULT_SERVER,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        *,
        access: Access = OPEN,
        retry: bool = True,
    ) -> None:
        """`server` is HOST:PORT or a channel; either way the client closes it. `timeout_s` is for each call.

        With `retry`, a channel made here follows the service's retry policy.
        """
        self._call: dict[str, Any] = {"timeout": timeout_s, "metadata": access.metadata(server)}
        super().__init__(server, access, retry)
        self._stub = AffectServiceStub(self._channel)

    def generate(self, context: str | Sequence[str], **options: Unpack[Options]) -> pb.GenerateResponse:
        return self._stub.Generate(pb.GenerateRequest(**request_fields(context, options)), **self._call)

    def stream(self, context: str | Sequence[str], **options: Unpack[Options]) -> Generator[pb.StreamGenerateResponse]:
        """Closing the generator cancels the reply."""
        call = self._stub.StreamGenerate(pb.StreamGenerateRequest(**request_fields(context, options)), **self._call)
        try:
            yield from call
        finally:
            call.cancel()

    def retrieve(self, context: str | Sequence[str], **options: Unpack[RetrieveOptions]) -> pb.RetrieveResponse:
        return self._stub.Retrieve(pb.RetrieveRequest(**request_fields(context, options)), **self._call)

    def rewrite(self, text: str, polarity: Polarity, **options: Unpack[RewriteOptions]) -> pb.RewriteResponse:
        request = pb.RewriteRequest(text=text, **_fields({"polarity": polarity, **options}))
        return self._stub.Rewrite(request, **self._call)

    def classify(
        self, texts: str | Sequence[str], model_versions: Mapping[str, int] | None = None
    ) -> pb.ClassifyResponse:
        return self._stub.Classify(
            pb.ClassifyRequest(**_fields({"texts": texts, "model_versions": model_versions})), **self._call
        )


class AdminClient(_Connection):
    def __init__(self, server: str, admin_token: str, *, access: Access = OPEN) -> None:
        self._call: dict[str, Any] = {"timeout": ADMIN_TIMEOUT_S, "metadata": access.metadata(server, admin_token)}
        super().__init__(server, access, retry=False)
        self._stub = AdminServiceStub(self._channel)

    def list_models(self) -> admin_pb.ListModelsResponse:
        return self._stub.ListModels(admin_pb.ListModelsRequest(), **self._call)

    def publish(
        self, model_versions: Mapping[str, int], canary_share: float | None = None, force: bool = False
    ) -> admin_pb.PublishModelResponse:
        request = admin_pb.PublishModelRequest(model_versions=model_versions, canary_share=canary_share, force=force)
        return self._stub.PublishModel(request, **self._call)

    def roll_back(self, model: str = "") -> admin_pb.RollBackModelResponse:
        return self._stub.RollBackModel(admin_pb.RollBackModelRequest(model=model), **self._call)


class AsyncClient:
    """`Client` for asyncio."""

    def __init__(
        self,
        server: str | grpc.aio.Channel = DEFAULT_SERVER,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        *,
        access: Access = OPEN,
        retry: bool = True,
    ) -> None:
        self._call: dict[str, Any] = {"timeout": timeout_s, "metadata": access.metadata(server)}
        self._channel: grpc.aio.Channel = access.channel(grpc.aio, server, retry) if isinstance(server, str) else server
        self._stub = AffectServiceStub(self._channel)

    async def generate(self, context: str | Sequence[str], **options: Unpack[Options]) -> pb.GenerateResponse:
        return await self._stub.Generate(pb.GenerateRequest(**request_fields(context, options)), **self._call)

    async def stream(
        self, context: str | Sequence[str], **options: Unpack[Options]
    ) -> AsyncGenerator[pb.StreamGenerateResponse]:
        call = self._stub.StreamGenerate(pb.StreamGenerateRequest(**request_fields(context, options)), **self._call)
        try:
            async for message in call:
                yield message
        finally:
            call.cancel()

    async def retrieve(self, context: str | Sequence[str], **options: Unpack[RetrieveOptions]) -> pb.RetrieveResponse:
        return await self._stub.Retrieve(pb.RetrieveRequest(**request_fields(context, options)), **self._call)

    async def rewrite(self, text: str, polarity: Polarity, **options: Unpack[RewriteOptions]) -> pb.RewriteResponse:
        request = pb.RewriteRequest(text=text, **_fields({"polarity": polarity, **options}))
        return await self._stub.Rewrite(request, **self._call)

    async def classify(
        self, texts: str | Sequence[str], model_versions: Mapping[str, int] | None = None
    ) -> pb.ClassifyResponse:
        return await self._stub.Classify(
            pb.ClassifyRequest(**_fields({"texts": texts, "model_versions": model_versions})), **self._call
        )

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
