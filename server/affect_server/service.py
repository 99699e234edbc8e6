"""`AffectService`: admits a call, picks its versions, and turns wire messages into work and back."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from affect.v1 import affect_service_pb2 as pb
from affect.v1 import affect_service_pb2_grpc as pb_grpc
from affect_server import telemetry
from affect_server.admission import Lane
from affect_server.edge import Context
from affect_server.errors import NotServedError
from affect_server.fleet import Fleet
from affect_server.generation import Generation
from affect_server.rdr import validation
from affect_server.rdr.inputs import MAX_TEXT_CHARACTERS
from affect_server.rdr.polarity import Polarity, probabilities
from affect_server.rdr.ranking import Ranking
from affect_server.rdr.retrieval import Retrieval, RetrievalSettings
from affect_server.rdr.rewriter import MAX_AT_ONCE, Rewriter
from affect_server.reply import Reply
from affect_server.repository import ENSEMBLE, FLOWS, GENERATORS, PARTS, SCREENER, Flow, architecture_of
from affect_server.scheduler import Limits
from affect_server.screening import Screen, ScreenedReply, ScreenSettings
from affect_server.stateless import MAX_BATCH
from affect_server.tasks import reading
from affect_server.validation import validate

POLARITIES = {polarity: pb.Polarity.Value(f"POLARITY_{polarity.name}") for polarity in Polarity}
Models = dict[str, Any]  # by unit, each of its own class


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(Limits, RetrievalSettings, ScreenSettings):
    pass


class AffectService(pb_grpc.AffectServiceServicer):
    def __init__(self, fleet: Fleet, flows: Collection[Flow], settings: ServiceSettings, triton_count: int = 1) -> None:
        self._fleet, self._flows, self._settings = fleet, flows, settings
        running, at_once = triton_count * settings.max_running, triton_count * MAX_AT_ONCE
        self._generating = Lane("generate", running, running + settings.max_waiting)
        self._rewriting = Lane("rewrite", at_once, settings.max_retrieval_calls)
        self._looking_up = Lane("lookup", at_once, settings.max_retrieval_calls)
        self._rewrite_turn = asyncio.Semaphore(at_once)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        return pb.GenerateResponse(**await self._generate(request, context, None))

    async def StreamGenerate(self, request: pb.StreamGenerateRequest, context: Context) -> None:  # type: ignore[override]
        # The reply is written in a task of its own, so a slow reader keeps neither its place nor its versions.
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        writing = asyncio.create_task(self._generate(request, context, pieces.put_nowait))
        writing.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            # Writes rather than yields: grpc leaves a cancelled generator to the garbage collector.
            while text := await pieces.get():
                await context.write(pb.StreamGenerateResponse(text=text))
            await context.write(pb.StreamGenerateResponse(**await writing))
        finally:
            if not writing.cancel() and not writing.cancelled():
                writing.exception()  # or asyncio would log it

    async def Retrieve(self, request: pb.RetrieveRequest, context: Context) -> pb.RetrieveResponse:
        may_rewrite = request.polarity and request.strategy not in (pb.STRATEGY_RERANK, pb.STRATEGY_BASE)
        lane, wanted = self._rewriting if may_rewrite else self._looking_up, (*FLOWS["retrieve"], SCREENER)
        with self._admitted("retrieve", lane, wanted, request.model_versions, context, request.candidates) as models:
            matchers = {kind: model for unit, model in models.items() if (kind := architecture_of(unit))}
            labeller = models["discriminator"].manifest.fingerprint
            ranking = Ranking(models["retriever"], matchers, self._settings.recall_count, labeller)
            flow = Retrieval(ranking, self._rewriter(models), self._settings)
            with telemetry.stage("validate"):
                query = await reading(request.candidates[:MAX_BATCH], lambda: validation.retrieve_query(request, flow))
            answer, ranked = await flow.retrieve(query)
        own = list(query.candidates)
        response = pb.RetrieveResponse(
            flagged=answer is None,
            ranking=[own.index(each.text) for each in ranked if own],
            model_versions=_versions(models) | ranking.matcher_version(query.ranker),
            seed=query.sampling.seed,
            dropped_turn_count=len(request.context) - len(query.context),
        )
        if answer:
            response.text, response.polarity = answer.text, POLARITIES[answer.polarity]
            response.source_text, response.source_id = answer.source.text, answer.source.id
            response.rewritten = answer.text != answer.source.text
            response.satisfied = query.polarity in (None, answer.polarity)
            response.skipped_count = answer.skipped_count
        met = "rewritten" if response.rewritten else "unchanged" if response.satisfied else "unsatisfied"
        telemetry.RETRIEVALS.labels(*ranking.retriever.labels, met if answer else "flagged").inc()
        return response

    async def Rewrite(self, request: pb.RewriteRequest, context: Context) -> pb.RewriteResponse:
        wanted = "discriminator", *GENERATORS, SCREENER
        with self._admitted("retrieve", self._rewriting, wanted, request.model_versions, context) as models:
            with telemetry.stage("validate"):
                polarity, sampling = validation.rewrite_fields(request, models["discriminator"])
            rewrite = await self._rewriter(models).rewrite(request.text, polarity, sampling)
        return pb.RewriteResponse(
            text=rewrite.text if rewrite else request.text,
            satisfied=rewrite is not None,
            deleted_words=rewrite.deleted_words if rewrite else (),
            model_versions=_versions(models),
            seed=sampling.seed,
        )

    async def Classify(self, request: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        pins, wanted = request.model_versions, ["discriminator"]
        with self._admitted("retrieve", self._looking_up, wanted, pins, context, request.texts) as models:
            with telemetry.stage("validate"):
                tokens = await reading(
                    request.texts[:MAX_BATCH], lambda: validation.classify_tokens(request, models["discriminator"])
                )
            with telemetry.stage("discriminate"):
                logits = await models["discriminator"].run_tokens(tokens)
        names = [polarity.name.lower() for polarity in Polarity]
        results = [
            pb.Classification(polarity=POLARITIES[Polarity.of(row)], **dict(zip(names, shares, strict=True)))
            for row, shares in zip(logits, probabilities(logits).tolist(), strict=True)
        ]
        return pb.ClassifyResponse(results=results, model_versions=_versions(models))

    async def _generate(
        self,
        request: pb.GenerateRequest | pb.StreamGenerateRequest,
        context: Context,
        emit: Callable[[str], None] | None,
    ) -> dict[str, Any]:
        """The fields of the last message. Text that comes before it goes to `emit`, if there is one."""
        arrived_at, silent = time.monotonic(), True

        def note_text() -> None:
            nonlocal silent
            if silent:
                telemetry.FIRST_TEXT_SECONDS.labels(*model.labels).observe(time.monotonic() - arrived_at)
            silent = False

        with self._admitted(
            "generate", self._generating, (*PARTS, SCREENER), request.model_versions, context
        ) as models:
            model: Generation = models[ENSEMBLE]
            with telemetry.stage("validate"):
                asked = validate(request, model.encoder, self._settings)
            screen = self._screen(models)
            screened, unsent = ScreenedReply(screen), ""
            if asked.best_of > 1:
                written = await model.best_first(asked)
                flags = await screen.flags([text for _, text in written])
                reply, unsent = written[flags.index(min(flags))]
            else:
                async with contextlib.aclosing(model.generate(reply := model.start(asked))) as pieces:
                    async for piece, last in pieces:
                        unsent += piece
                        if emit and not last:
                            text, unsent = await screened.add(unsent, last=False), ""
                            if text:
                                emit(text)
                                note_text()
            text = await screened.add(unsent, last=True)
        if emit:
            note_text()
        _record_times(reply, arrived_at, model.labels)
        assert reply.finish is not None
        return {
            "text": text,
            "finish_reason": f"FINISH_REASON_{'FLAGGED' if screened.flagged else reply.finish.name}",
            "seed": asked.sampling.seed,
            "prompt_token_count": len(asked.prompt.context),
            "output_token_count": len(reply.tokens),
            "model_versions": _versions(models),
            "dropped_turn_count": asked.dropped_turn_count,
        }

    @contextlib.contextmanager
    def _admitted(
        self,
        flow: Flow,
        lane: Lane,
        wanted: Collection[str],
        pins: Mapping[str, int],
        context: Context,
        texts: Sequence[str] = (),
    ) -> Iterator[Models]:
        if flow not in self._flows:
            raise NotServedError(f"this server's --flows leave out {flow}")
        characters = sum(min(len(text), MAX_TEXT_CHARACTERS) for text in texts[:MAX_BATCH])  # any more is invalid
        with lane.admitted(context.time_remaining(), characters), self._fleet.pick(wanted, pins) as models:
            yield models

    def _screen(self, models: Models) -> Screen:
        return Screen(models.get(SCREENER), self._settings.screen_threshold)

    def _rewriter(self, models: Models) -> Rewriter:
        neutral, affective = (models[name] for name in GENERATORS)
        effort = self._settings.delete_share, self._settings.rewrite_samples
        return Rewriter(models["discriminator"], neutral, affective, self._screen(models), *effort, self._rewrite_turn)


def _versions(models: Models) -> dict[str, int]:
    """All but the matchers'."""
    return {
        name: number
        for unit, model in models.items()
        if not architecture_of(unit)
        for name, number in model.versions.items()
    }


def _record_times(reply: Reply, arrived_at: float, labels: tuple[str, str]) -> None:
    telemetry.QUEUE_SECONDS.labels(*labels).observe(reply.started_at - arrived_at)
    telemetry.FIRST_TOKEN_SECONDS.labels(*labels).observe(reply.first_token_at - arrived_at)
    if len(reply.tokens) > 1:
        each_s = (reply.last_token_at - reply.first_token_at) / (len(reply.tokens) - 1)
        telemetry.INTER_TOKEN_SECONDS.labels(*labels).observe(each_s)
    times = arrived_at, reply.started_at, reply.first_token_at, reply.last_token_at
    telemetry.past_stages(dict(zip(("queue", "prefill", "decode"), itertools.pairwise(times), strict=True)))
