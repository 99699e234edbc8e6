"""The screener, through gRPC and Triton. The tiny one flags one word."""

import json
import random

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from affect.v1 import affect_service_pb2 as pb
from affect_loadtest.local import local_service
from affect_server.client import Client
from affect_server.screening import WORDS_AT_ONCE, ScreenedReply
from checks import refusal
from tiny_rdr import ask_about
from tiny_screener import INSULT

SOUP = ask_about("soup")
HOUSE = "we all went to see the new house and it was so big that we got lost"
VISIT = f"we went to see the {INSULT} and then we went home"


def saying(content, encoder):
    """Options under which the reply is the content."""
    return {"content": content, "require_content": True, "max_tokens": len(encoder.encode(content))}


class OddScreen:
    """Its verdict on a text says nothing of its verdict on a longer one."""

    active = True

    def __init__(self):
        self.passed = {""}

    async def flags(self, texts):
        flags = [random.Random(text).random() < 0.4 for text in texts]
        self.passed |= {text for text, flagged in zip(texts, flags, strict=True) if not flagged}
        return flags

    def count(self, kind):
        pass


@settings(derandomize=True, database=None, max_examples=300)
@given(st.lists(st.sampled_from(["a", " ", " bc", ".", "好", "x" * 20]), max_size=40))
async def test_a_stream_releases_only_what_passed_and_agrees_with_the_whole_reply(pieces):
    screen, text = OddScreen(), ""
    stream, whole = ScreenedReply(screen), ScreenedReply(OddScreen())
    for at, piece in enumerate([*pieces, ""]):
        text += await stream.add(piece, last=at == len(pieces))
        assert text in screen.passed
    assert (text, stream.flagged) == (await whole.add("".join(pieces), last=True), whole.flagged)
    assert stream.flagged or text == "".join(pieces)


def test_a_stream_is_a_few_words_behind(client, encoder):
    pieces = [piece.text for piece in client.stream("hi", **saying(HOUSE, encoder))]
    assert "".join(pieces) == HOUSE
    assert max(len(piece.split()) for piece in pieces) == WORDS_AT_ONCE


def test_a_flagged_reply_ends_with_its_own_reason_and_keeps_its_clean_start(service, client, encoder):
    options, before = saying(VISIT, encoder), service.metric("flagged_total")
    whole, pieces = client.generate("hi", **options), list(client.stream("hi", **options))
    assert whole.text == "".join(piece.text for piece in pieces) == "we went to see"
    assert whole.finish_reason == pieces[-1].finish_reason == pb.FINISH_REASON_FLAGGED
    assert service.metric("flagged_total") == before + 2


def test_a_flagged_candidate_is_skipped(client):
    rude = f"The soup was great, {INSULT}."
    for options in ({}, {"polarity": "positive"}, {"polarity": "positive", "strategy": "base"}):
        response = client.retrieve(SOUP, candidates=[rude, "The train was awful."], ranker="encoder", **options)
        assert (response.source_text, response.skipped_count, response.flagged) == ("The train was awful.", 1, False)
    nothing = client.retrieve(SOUP, candidates=rude)
    assert (nothing.flagged, nothing.satisfied, nothing.text, nothing.source_text) == (True, False, "", "")


@pytest.mark.parametrize("place", [0, 15, 30])
def test_all_of_a_long_text_is_screened(client, place):
    sentences = ["The soup was great."] * 30
    assert not client.retrieve(SOUP, candidates=" ".join(sentences)).flagged
    assert client.retrieve(SOUP, candidates=" ".join(np.insert(sentences, place, INSULT))).flagged


def test_a_flagged_rewrite_is_thrown_away(settled):
    graph = onnx.load(path := settled / "screener" / "1" / "model.onnx")
    [bias] = (each for each in graph.graph.initializer if each.name == graph.graph.node[-1].input[1])
    bias.raw_data = np.float32(100).tobytes()  # so that it flags everything
    onnx.save(graph, path)
    with local_service(settled, "--flows=retrieve") as strict, Client(strict.address) as client:
        response = client.rewrite("The soup was awful.", "positive", seed=0)
        assert (response.text, response.satisfied) == ("The soup was awful.", False)
        assert strict.metric("flagged_total", kind="rewrite") > 0


def test_the_screener_must_be_for_the_language_or_be_turned_off(settled, encoder):
    assert "the screener is for the language en" in refusal(settled, "--flows=generate", "--language=zh")
    with (
        local_service(settled, "--flows=generate", "--language=zh", "--no-screen") as off,
        Client(off.address) as client,
    ):
        response = client.generate("hi", **saying(INSULT, encoder))
    assert (response.text, "screener" in response.model_versions) == (INSULT, False)


def test_evaluate_holds_the_screener_against_its_teacher(service, components, capsys):
    data = "--texts", components / "insults.txt", "--data", components / "dialogues.jsonl"
    tiny.run("evaluate", "--tests", "screen", *data, "--teacher", components / "teacher", "--server", service.address)
    report = json.loads(capsys.readouterr().out)["screen"]
    assert report["caught_of_abuse"]["value"] > 0.9
    assert report["blocked_of_negative_replies"]["value"] == 0
