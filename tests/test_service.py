"""The gRPC API over real Triton and the tiny models."""

import asyncio
import dataclasses

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from affect.v1 import affect_service_pb2 as pb
from affect.v1.affect_service_pb2_grpc import AffectServiceStub
from affect_loadtest.driver import Call, drive
from affect_server.client import AsyncClient
from affect_server.reply import Sampling
from affect_training.checkpoint import load_eccrg
from affect_training.eccrg import Batch
from checks import call_lm_a, eventually, step_count, texts, varied_calls

NAN = float("nan")
BAD_CALLS = [
    ([], {}, "context must have at least 1 turn"),
    (["hi", " \n"], {}, "context[1] must have at least 1 word"),
    (["hi", "word " * 300], {}, "context[1], the last turn, must be at most 254 tokens"),
    (["x" * 9_000_000], {}, "got 9000000 characters"),
    (["hi"], {"content": "word " * 70}, "content must be at most 64 tokens"),
    (["hi"], {"require_content": True}, "require_content needs content"),
    (["hi"], {"content": "a b c", "require_content": True, "max_tokens": 2}, "fit in sampling.max_tokens, 2"),
    (["hi"], {"temperature": NAN}, "sampling.temperature must be from 0 to 2; got nan"),
    (["hi"], {"temperature": -1}, "sampling.temperature"),
    (["hi"], {"top_p": 0}, "sampling.top_p must be above 0 and at most 1"),
    (["hi"], {"top_p": NAN}, "sampling.top_p"),
    (["hi"], {"top_k": -1}, "sampling.top_k"),
    (["hi"], {"repetition_penalty": float("inf")}, "sampling.repetition_penalty"),
    (["hi"], {"seed": -1}, "sampling.seed"),
    (["hi"], {"max_tokens": 0}, "sampling.max_tokens must be from 1 to 64"),
    (["hi"], {"max_tokens": 65}, "sampling.max_tokens must be from 1 to 64"),
    (["hi"], {"min_tokens": 9, "max_tokens": 8}, "sampling.min_tokens must be from 0 to 8"),
    (["hi"], {"stop": [""]}, "sampling.stop[0]"),
    (["hi"], {"stop": ["a"] * 9}, "sampling.stop must have at most 8"),
]


def test_a_greedy_reply_is_the_one_pytorch_would_write(client, checkpoint, encoder):
    model, tokens = load_eccrg(checkpoint), []
    prompt = encoder.prompt([encoder.encode("I burned the rice.")], (), "joy")
    for _ in range(4):
        logits = model(Batch.of([prompt], [tokens], torch.device("cpu")))[-1]
        logits[[encoder.opening, encoder.separator]] = -torch.inf
        tokens.append(logits.argmax().item())
    response = client.generate("I burned the rice.", emotion="joy", temperature=0, min_tokens=4, max_tokens=4)
    assert response.text == encoder.tokenizer.decode(tokens).strip()
    assert (response.prompt_token_count, response.output_token_count) == (len(prompt.context), 4)
    assert response.finish_reason == pb.FINISH_REASON_MAX_TOKENS
    assert response.model_versions == {"lm_a": 1, "ecc_layer": 1, "lm_b": 1, "screener": 1}


def test_the_reported_seed_repeats_the_reply_and_others_vary_it(client):
    first = client.generate("hi", temperature=2, min_tokens=10)
    assert client.generate("hi", temperature=2, min_tokens=10, seed=first.seed) == first
    assert client.generate("hi", temperature=2, min_tokens=10).text != first.text


async def test_a_seed_gives_the_same_text_alone_or_in_a_mixed_batch_streamed_or_not(service):
    calls = varied_calls(60)
    alone = await texts(service.address, calls, 1)
    flipped = [dataclasses.replace(call, stream=not call.stream) for call in calls]
    assert await texts(service.address, flipped, 7) == alone
    assert await texts(service.address, calls, 60) == alone


async def test_a_lost_cache_is_rebuilt_without_changing_a_reply(service):
    calls = varied_calls(24, min_tokens=64, max_tokens=64)
    expected = await texts(service.address, calls, 8)
    disturbed = asyncio.create_task(texts(service.address, calls, 8))
    for size in range(400, 403):
        await asyncio.to_thread(eventually, lambda: call_lm_a(service.triton_address) > 0)
        await asyncio.to_thread(call_lm_a, service.triton_address, size)
    assert await disturbed == expected


async def test_cancelling_stops_the_work_and_frees_the_cache(service):
    async def steps_for(cancel_after):
        calls, before = varied_calls(8, min_tokens=64, max_tokens=64, temperature=2), step_count(service)
        async with AsyncClient(service.address) as client:
            for call in calls:
                await drive(client, [dataclasses.replace(call, stream=True, cancel_after=cancel_after)], 1)
                await asyncio.to_thread(eventually, lambda: call_lm_a(service.triton_address) == 0)
        return step_count(service) - before

    assert await steps_for(cancel_after=1) < await steps_for(cancel_after=None) / 2


async def test_bad_requests_name_their_field_and_leave_the_batch_alone(service):
    good = varied_calls(len(BAD_CALLS))
    bad = [Call(context, options, stream=at % 2 == 0) for at, (context, options, _) in enumerate(BAD_CALLS)]
    async with AsyncClient(service.address) as client:
        outcomes = await drive(client, [call for pair in zip(good, bad, strict=True) for call in pair], 8)
    assert [outcome.response.text for outcome in outcomes[::2]] == await texts(service.address, good, 1)
    for outcome, (_, _, cause) in zip(outcomes[1::2], BAD_CALLS, strict=True):
        assert outcome.status == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in outcome.details


def test_an_unknown_emotion_is_refused(service):
    with (
        grpc.insecure_channel(service.address) as channel,
        pytest.raises(grpc.RpcError, match="emotion must be one of"),
    ):
        AffectServiceStub(channel).Generate(pb.GenerateRequest(context=["hi"], emotion=99))


def test_old_turns_drop_first_and_the_response_says_so(client):
    turns = [f"This is turn number {number}." for number in range(200)]
    long = client.generate(turns, seed=1)
    short = client.generate(turns[long.dropped_turn_count :], seed=1)
    assert long.dropped_turn_count > 100
    assert 240 < long.prompt_token_count <= 256
    assert (short.text, short.dropped_turn_count) == (long.text, 0)


async def test_the_largest_requests_fit_also_when_short_ones_join_them(service, encoder):
    assert len(encoder.encode("a")) == 1
    largest = Call(["a " * 254], {"content": "a " * 64, "emotion": "admiration", "min_tokens": 64, "seed": 0})
    calls = [largest, *varied_calls(30, min_tokens=3, max_tokens=3)]
    async with AsyncClient(service.address) as client:
        [alone], [joined, *_] = await drive(client, calls[:1], 1), await drive(client, calls, 2)
    assert (alone.response.prompt_token_count, alone.response.output_token_count) == (256, 64)
    assert joined.response == alone.response


@pytest.mark.parametrize("content", ["naïve 猫 🙂", "<|endoftext|>", "zebra\ncrossing"])
def test_required_content_always_appears(client, content):
    for seed in range(3):
        pieces = list(client.stream("hi", content=content, require_content=True, seed=seed, max_tokens=30))
        assert " ".join(content.split()) in "".join(piece.text for piece in pieces)
        assert [bool(piece.finish_reason) for piece in pieces] == [False] * (len(pieces) - 1) + [True]


def test_a_stop_string_ends_the_reply(client):
    whole = client.generate("hi", emotion="joy", temperature=0).text
    cut = client.generate("hi", emotion="joy", temperature=0, stop=" ")
    assert (cut.text, cut.finish_reason) == (whole.split()[0], pb.FINISH_REASON_STOP)


def test_health_and_reflection(service):
    with grpc.insecure_channel(service.address) as channel:
        assert "affect.v1.AffectService" in ProtoReflectionDescriptorDatabase(channel).get_services()
        for name in ("", "affect.v1.AffectService"):
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert response.status == health_pb2.HealthCheckResponse.SERVING


def test_control_strength_scales_the_ecc_layer(client):
    def texts(**options):
        return [client.generate("hi", emotion=name, seed=1, **options).text for name in ("joy", "sadness", "surprise")]

    assert len(set(texts(control_strength=0))) == 1
    assert texts(control_strength=1) == texts()
    assert len(set(texts())) > 1
    for wrong in (-0.1, 2.1, float("nan")):
        with pytest.raises(grpc.RpcError, match="control_strength must be from 0 to 2"):
            texts(control_strength=wrong)


def test_an_emotion_can_be_named_but_not_twice(service, client):
    with grpc.insecure_channel(service.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call, request = AffectServiceStub(channel).Generate, pb.GenerateRequest(context=["hi"], emotion_name=" Joy")
        request.sampling.seed = 4
        assert call(request).text == client.generate("hi", emotion="joy", seed=4).text
        request.emotion = pb.EMOTION_JOY
        with pytest.raises(grpc.RpcError, match="not both"):
            call(request)


def test_best_of_picks_among_the_seeds_siblings_and_prefers_one_that_ends(client):
    places = set()
    for seed in range(12):
        options = {"emotion": "joy", "max_tokens": 16, "temperature": 1}
        each = [client.generate("hi", seed=Sampling(seed, 1).sibling(at).seed, **options) for at in range(4)]
        best = client.generate("hi", seed=seed, best_of=4, **options)
        places.add([sibling.text for sibling in each].index(best.text))
        ended = [response.finish_reason == pb.FINISH_REASON_END_OF_TURN for response in (best, *each)]
        assert ended[0] == any(ended[1:])
    assert len(places) > 1


def test_best_of_keeps_its_seed_and_its_limit(client):
    whole, [streamed] = client.generate("hi", seed=5, best_of=4), client.stream("hi", seed=5, best_of=4)
    assert (streamed.text, streamed.seed, whole.seed) == (whole.text, 5, 5)
    with pytest.raises(grpc.RpcError, match="best_of must be from 1 to 8; got 9"):
        client.generate("hi", best_of=9)
