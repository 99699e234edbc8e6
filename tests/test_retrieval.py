"""`Retrieve`, `Rewrite` and `Classify` through gRPC and Triton, on the toy language."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import grpc
import pytest

import tiny
from affect.v1 import affect_service_pb2 as pb
from affect_loadtest.local import local_service
from affect_server.client import AsyncClient, Client
from affect_server.rdr.bank import Candidate
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.retrieval import Query, Retrieval, RetrievalSettings
from affect_server.rdr.rewriter import Rewrite
from affect_server.rdr.words import words
from checks import eventually, frozen
from tiny_rdr import REWRITES, THINGS, WORDS, ask_about

SOUP = ask_about("soup")


def polarity_of(client, text):
    return pb.Polarity.Name(client.classify(text).results[0].polarity).removeprefix("POLARITY_").lower()


def test_classify_gives_three_probabilities_whatever_the_neighbours(client):
    texts = [*REWRITES[0].values(), "</s> " * 40, *tiny.TURNS[:60], " ".join(tiny.TURNS[:5])]
    response = client.classify(texts)
    assert [result.polarity for result in response.results[:3]] == pb.Polarity.values()[1:]
    assert all(each.positive + each.neutral + each.negative == pytest.approx(1, abs=1e-5) for each in response.results)
    assert list(response.results) == [client.classify(text).results[0] for text in texts]
    assert response.model_versions == {"discriminator": 1}


@pytest.mark.parametrize("ranker", [None, "encoder", "smn", "msn", "blend"])
def test_each_ranker_finds_the_reply_in_the_index_and_among_candidates(client, ranker):
    candidates = [f"I think my {thing} is here." for thing in THINGS]
    stored = [client.retrieve(ask_about(thing), ranker=ranker) for thing in THINGS]
    own = [client.retrieve(ask_about(thing), ranker=ranker, candidates=candidates) for thing in THINGS]
    assert sum(response.source_id == f"r-{thing}" for response, thing in zip(stored, THINGS, strict=True)) >= 10
    assert sum(response.text == right for response, right in zip(own, candidates, strict=True)) >= 10
    assert all(each.satisfied and not each.rewritten and each.text == each.source_text for each in stored + own)
    assert stored[0].model_versions["retriever"] == 2
    if ranker in ("smn", "msn"):
        assert stored[0].model_versions["matcher"] == {"smn": 1, "msn": 2}[ranker]


def test_the_three_strategies(client):
    options = {"candidates": ["The train was great.", "The soup was awful."], "polarity": "positive", "seed": 0}
    base, rerank, rewrite = (client.retrieve(SOUP, strategy=name, **options) for name in ("base", "rerank", None))
    assert (base.text, base.satisfied, base.polarity) == ("The soup was awful.", False, pb.POLARITY_NEGATIVE)
    assert (rerank.text, rerank.satisfied, rerank.skipped_count) == ("The train was great.", True, 1)
    assert (rewrite.source_text, rewrite.rewritten, rewrite.satisfied) == ("The soup was awful.", True, True)
    assert rewrite.text in [f"The soup was {word}." for word in WORDS["positive"]]


async def test_a_rewrite_gives_way_to_a_reply_that_has_the_polarity_and_ranks_higher():
    ranked = [Candidate("bad soup", polarity=Polarity.NEGATIVE), Candidate("fine soup", polarity=Polarity.POSITIVE)]
    query = Query(["soup?"], [], [], Polarity.POSITIVE, "rewrite", "encoder", None)

    async def rank(context, turns, own, ranker):
        return [Candidate(text) for text in sorted(own, key=lambda text: ("soup" not in text, len(text)))] or ranked

    for rewritten, expected in (("ok soup", ("ok soup", 0)), ("ok day", ("fine soup", 1))):
        screen = SimpleNamespace(flags=AsyncMock(return_value=[False]), count=Mock())
        rewriter = SimpleNamespace(screen=screen, rewrite=AsyncMock(return_value=Rewrite(rewritten, [])))
        answer, _ = await Retrieval(SimpleNamespace(rank=rank), rewriter, RetrievalSettings()).retrieve(query)
        assert (answer.text, answer.skipped_count) == expected


def test_a_generators_config_may_list_an_output_that_is_no_longer_given(settled):
    config = settled / "affective_generator" / "config.pbtxt"
    config.write_text(config.read_text() + 'output [ { name: "log_probabilities" data_type: TYPE_FP64 dims: [ -1 ] } ]')
    with local_service(settled, "--flows=retrieve") as service, Client(service.address) as client:
        assert client.rewrite("The soup was awful.", "positive", seed=0).satisfied


def test_retrieve_falls_through_to_later_candidates_and_then_tells_the_truth(client):
    options = {"polarity": "positive", "max_tokens": 2}  # no rewrite can end so soon
    later = client.retrieve(SOUP, candidates=["The soup was awful.", "The train was great."], **options)
    assert (later.text, later.satisfied, later.rewritten, later.skipped_count) == (
        "The train was great.",
        True,
        False,
        1,
    )
    none = client.retrieve(SOUP, candidates="The soup was awful.", **options)
    assert (none.text, none.satisfied, none.rewritten) == ("The soup was awful.", False, False)
    assert not client.rewrite("The soup was awful.", "positive", max_tokens=2).satisfied


@pytest.mark.parametrize("source", WORDS)
@pytest.mark.parametrize("target", WORDS)
def test_rewrite_reaches_each_polarity_from_each(client, source, target):
    text = f"The hotel in Oslo was {WORDS[source][0]} at 7."
    response = client.rewrite(text, target, seed=1)
    assert response.satisfied
    things = THINGS if "hotel" in response.deleted_words else ["hotel"]
    assert response.text in [f"The {thing} in Oslo was {word} at 7." for thing in things for word in WORDS[target]]
    if source in (target, "neutral"):
        assert not response.deleted_words
    else:
        assert WORDS[source][0] in response.deleted_words
        assert len(response.deleted_words) == 2


def test_a_long_text_is_rewritten_whole(client):
    text = "\n".join(f"The {thing} was awful.  The {thing} was boring." for thing in THINGS)
    response = client.rewrite(text, "positive", seed=0)
    assert response.satisfied
    assert len(words(response.text)) == len(words(text))
    assert (response.text.count("\n"), response.text.count("awful") + response.text.count("boring")) == (
        len(THINGS) - 1,
        0,
    )


async def test_satisfied_is_true_to_classify_and_a_seed_holds_under_load(service, client):
    calls = [(text, target) for text in [*tiny.TURNS[:8], *REWRITES[5].values(), "?!", "好"] for target in WORDS]
    alone = [client.rewrite(*call, seed=3, temperature=1.5) for call in calls]
    async with AsyncClient(service.address) as many:
        assert await asyncio.gather(*(many.rewrite(*call, seed=3, temperature=1.5) for call in calls)) == alone
    assert {response.satisfied for response in alone} == {True, False}
    for (text, target), response in zip(calls, alone, strict=True):
        assert response.satisfied == (polarity_of(client, response.text) == target)
        assert response.satisfied or response.text == text


def test_old_turns_are_dropped_and_counted(client):
    response = client.retrieve(["", *["Well, well, well."] * 10_000, SOUP])
    assert 9_980 < response.dropped_turn_count < 10_001


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.classify([]), "texts must have from 1 to 256 items; got 0"),
        (lambda c: c.classify(["a"] * 257), "got 257"),
        (lambda c: c.classify(["a", " "]), r"texts\[1\] must have at least 1 word"),
        (lambda c: c.rewrite("a " * 300, "positive"), "text must be at most 256 tokens; got 300"),
        (lambda c: c.rewrite("a" * 10**6, "positive"), "got 1000000 characters"),
        (lambda c: c.rewrite("a", "unspecified"), "polarity must be one of positive, neutral, negative; got none"),
        (lambda c: c.rewrite("a", "positive", top_p=0), "sampling.top_p"),
        (lambda c: c.retrieve([]), "context must have at least 1 turn"),
        (lambda c: c.retrieve(["", "a"]), r"context\[0\] must have at least 1 word"),
        (lambda c: c.retrieve("a " * 300), "the last turn, must be at most 256 tokens"),
        (lambda c: c.retrieve("a", candidates=["b", ""]), r"candidates\[1\]"),
        (lambda c: c._stub.Retrieve(pb.RetrieveRequest(context=["a"], strategy=9)), "strategy must be one of"),
    ],
)
def test_bad_input_names_its_field(client, call, cause):
    with pytest.raises(grpc.RpcError, match=cause) as raised:
        call(client)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_overload_is_refused_and_cancelled_calls_free_their_places(settled):
    with local_service(settled, "--flows=retrieve", "--max-retrieval-calls=4") as service:
        async with AsyncClient(service.address, timeout_s=2, retry=False) as hasty:
            with frozen(service, "affective_generator"):
                calls = [hasty.rewrite("The soup was awful.", "positive") for _ in range(30)]
                codes = [error.code().name for error in await asyncio.gather(*calls, return_exceptions=True)]
                await asyncio.to_thread(eventually, lambda: not service.metric("calls_under_way"))
        assert sorted(codes) == ["DEADLINE_EXCEEDED"] * 4 + ["RESOURCE_EXHAUSTED"] * 26
        async with AsyncClient(service.address) as client:
            responses = await asyncio.gather(*(client.rewrite("The soup was awful.", "positive") for _ in range(4)))
        assert all(response.satisfied for response in responses)


def test_the_callers_candidates_come_back_ranked(client):
    candidates = ["The train was there.", "The train was there.", "The soup was there."]
    assert client.retrieve("Tell me about the soup.", candidates=candidates, ranker="encoder").ranking == [2, 0]
    assert client.retrieve("Tell me about the soup.").ranking == []


def test_the_commands(service, capsys):
    server = "--server", service.address
    tiny.run("classify", "The soup was great.", "The soup was awful.", *server)
    assert capsys.readouterr().out.split()[::2] == ["positive", "negative"]
    tiny.run("retrieve", SOUP, "--polarity", "negative", "--json", *server)
    response = json.loads(capsys.readouterr().out)
    assert (response["source_id"], response["rewritten"], response["polarity"]) == ("r-soup", True, "POLARITY_NEGATIVE")
    tiny.run("rewrite", "The soup was awful.", "--polarity", "positive", "--max-tokens", 1, *server)
    assert tuple(capsys.readouterr()) == ("The soup was awful.\n", "note: this is not positive\n")
