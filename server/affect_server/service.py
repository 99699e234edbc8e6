"""The gRPC edge: wire messages in and out, and the one place where errors become statuses."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc

from affect.v1 import affect_service_pb2 as pb
from affect.v1 import affect_service_pb2_grpc as pb_grpc
from affect_server.errors import BackendError, InvalidRequestError, NotServedError, OverloadedError
from affect_server.generation import Generation
from affect_server.rdr import validation
from affect_server.rdr.polarity import Polarity, probabilities
from affect_server.rdr.retrieval import Retrieval
from affect_server.reply import Reply
from affect_server.validation import validate

Context = grpc.aio.ServicerContext[Any, Any]
POLARITIES = {polarity: pb.Polarity.Value(f"POLARITY_{polarity.name}") for polarity in Polarity}
logger = logging.getLogger(__name__)


class AffectService(pb_grpc.AffectServiceServicer):
    def __init__(self, generation: Generation | None, retrieval: Retrieval | None, failed: asyncio.Event) -> None:
        """Sets `failed` whenever Triton fails a call."""
        self._generation = generation
        self._retrieval = retrieval
        self._failed = failed

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._writing(request, context) as (reply, pieces):
            return pb.GenerateResponse(text="".join([text async for text, _ in pieces]), **self._summary(reply))

    async def StreamGenerate(self, request: pb.StreamGenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writes rather than yields: grpc leaves a cancelled generator to the garbage collector, and the reply with it.
        async with self._writing(request, context) as (reply, pieces):
            async for text, last in pieces:
                await context.write(pb.StreamGenerateResponse(text=text, **(self._summary(reply) if last else {})))

    async def Retrieve(self, request: pb.RetrieveRequest, context: Context) -> pb.RetrieveResponse:
        async with self._retrieving(context, request.candidates) as flow:
            query = validation.retrieve_query(request, flow)
            answer = await flow.retrieve(query)
            return pb.RetrieveResponse(
                text=answer.text,
                source_text=answer.source.text,
                rewritten=answer.text != answer.source.text,
                satisfied=query.polarity in (None, answer.polarity),
                model_versions=flow.versions | flow.ranking.matcher_version(query.ranker),
                source_id=answer.source.id,
                skipped_count=answer.skipped_count,
                polarity=POLARITIES[answer.polarity],
                seed=query.sampling.seed,
                dropped_turn_count=len(request.context) - len(query.context),
            )

    async def Rewrite(self, request: pb.RewriteRequest, context: Context) -> pb.RewriteResponse:
        async with self._retrieving(context, [request.text]) as flow:
            polarity, sampling = validation.rewrite_fields(request, flow)
            rewrite = await flow.rewriter.rewrite(request.text, polarity, sampling)
            return pb.RewriteResponse(
                text=rewrite.text if rewrite else request.text,
                satisfied=rewrite is not None,
                deleted_words=rewrite.deleted_words if rewrite else (),
                model_versions={name: version for name, version in flow.versions.items() if name != "retriever"},
                seed=sampling.seed,
            )

    async def Classify(self, request: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        async with self._retrieving(context, request.texts) as flow:
            logits = await flow.discriminator.run_tokens(validation.classify_tokens(request, flow))
            names = [polarity.name.lower() for polarity in Polarity]
            results = [
                pb.Classification(polarity=POLARITIES[Polarity.of(row)], **dict(zip(names, shares, strict=True)))
                for row, shares in zip(logits, probabilities(logits).tolist(), strict=True)
            ]
            return pb.ClassifyResponse(
                results=results, model_versions={"discriminator": flow.versions["discriminator"]}
            )

    @contextlib.asynccontextmanager
    async def _writing(
        self, message: pb.GenerateRequest | pb.StreamGenerateRequest, context: Context
    ) -> AsyncIterator[tuple[Reply, AsyncIterator[tuple[str, bool]]]]:
        """A reply and its pieces. Leaving the block cancels it."""
        async with self._statuses(context):
            if not (flow := self._generation):
                raise NotServedError("this server's --flows leave out generate")
            reply = flow.release.start(validate(message, flow.release.encoder, flow.limits))
            async with contextlib.aclosing(flow.engine.generate(reply)) as pieces:
                yield reply, pieces

    @contextlib.asynccontextmanager
    async def _retrieving(self, context: Context, texts: Sequence[str]) -> AsyncIterator[Retrieval]:
        async with self._statuses(context):
            if not (flow := self._retrieval):
                raise NotServedError("this server's --flows leave out retrieve")
            with flow.admitted(texts):
                yield flow

    @contextlib.asynccontextmanager
    async def _statuses(self, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OverloadedError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except NotServedError as error:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, str(error))
        except BackendError as error:
            self._failed.set()
            logger.warning("a call failed: %s", error)  # it can hold paths and addresses, so the caller is not told
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the models in Triton are not answering; retry shortly")

    def _summary(self, reply: Reply) -> dict[str, Any]:
        assert reply.finish is not None
        assert self._generation is not None
        return {
            "finish_reason": f"FINISH_REASON_{reply.finish.name}",
            "seed": reply.request.sampling.seed,
            "prompt_token_count": len(reply.request.prompt.context),
            "output_token_count": len(reply.tokens),
            "model_versions": self._generation.versions,
            "dropped_turn_count": reply.request.dropped_turn_count,
        }
