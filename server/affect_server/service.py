"""The gRPC edge: wire messages in and out, and the one place where errors become statuses."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from affect.v1 import affect_service_pb2 as pb
from affect.v1 import affect_service_pb2_grpc as pb_grpc
from affect_server.engine import Engine
from affect_server.errors import BackendError, InvalidRequestError, OverloadedError
from affect_server.release import Release
from affect_server.reply import Reply
from affect_server.scheduler import Limits
from affect_server.validation import validate

Context = grpc.aio.ServicerContext[Any, Any]


class AffectService(pb_grpc.AffectServiceServicer):
    def __init__(self, engine: Engine, release: Release, limits: Limits) -> None:
        self._engine = engine
        self._release = release
        self._limits = limits

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._writing(request, context) as (reply, pieces):
            return pb.GenerateResponse(text="".join([text async for text, _ in pieces]), **self._summary(reply))

    async def StreamGenerate(self, request: pb.StreamGenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writes rather than yields: grpc leaves a cancelled generator to the garbage collector, and the reply with it.
        async with self._writing(request, context) as (reply, pieces):
            async for text, last in pieces:
                await context.write(pb.StreamGenerateResponse(text=text, **(self._summary(reply) if last else {})))

    @contextlib.asynccontextmanager
    async def _writing(
        self, message: pb.GenerateRequest | pb.StreamGenerateRequest, context: Context
    ) -> AsyncIterator[tuple[Reply, AsyncIterator[tuple[str, bool]]]]:
        """A reply and its pieces. Leaving the block cancels it."""
        try:
            reply = self._release.start(validate(message, self._release.encoder, self._limits))
            async with contextlib.aclosing(self._engine.generate(reply)) as pieces:
                yield reply, pieces
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OverloadedError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except BackendError:
            # The cause is in the log. It can hold paths and addresses that are not the caller's business.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the models in Triton are not answering; retry shortly")

    def _summary(self, reply: Reply) -> dict[str, Any]:
        assert reply.finish is not None
        return {
            "finish_reason": f"FINISH_REASON_{reply.finish.name}",
            "seed": reply.request.sampling.seed,
            "prompt_token_count": len(reply.request.prompt.context),
            "output_token_count": len(reply.tokens),
            "model_versions": self._release.versions,
            "dropped_turn_count": reply.request.dropped_turn_count,
        }
