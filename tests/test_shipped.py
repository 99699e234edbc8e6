"""The shipped weights, from an empty repository to replies. This downloads the base models unless they are cached."""

import asyncio
import shutil
import signal
import subprocess
import sys
import typing

import psutil
import pytest

from affect_export.export import SHIPPED
from affect_loadtest.driver import Call
from affect_loadtest.local import local_service
from affect_loadtest.prompts import PHRASES
from affect_server.client import Client, Emotion
from affect_server.repository import PARTS, Repository
from checks import call_lm_a, eventually, texts, varied_calls


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """Served from a repository whose first start was interrupted in the middle of the export."""
    repository = Repository(tmp_path_factory.mktemp("shipped"))
    with subprocess.Popen(
        [sys.executable, "-m", "affect_server", "serve", "--port=0", f"--repository={repository.root}"]
    ) as first:
        try:
            eventually(
                lambda: first.poll() is not None or (repository.state / "staging" / "lm_b").exists(), timeout_s=1800
            )
            children = psutil.Process(first.pid).children()
        finally:
            first.send_signal(signal.SIGINT)
    assert first.returncode == 0
    assert not any(child.is_running() for child in children)
    assert repository.missing(PARTS) == list(PARTS)
    with local_service(repository.root) as service:
        yield service
    shutil.rmtree(repository.root)


def test_the_weights_fit_their_budget():
    assert sum(path.stat().st_size for path in (SHIPPED / "eccrg").iterdir()) < 20e6
    assert sum(path.stat().st_size for path in SHIPPED.glob("*/*")) < 40e6


async def test_emotion_and_content_steer_real_replies(shipped):
    context = ["I went back to my home town last week."]
    calls = [Call(context, {"emotion": emotion, "temperature": 0}) for emotion in typing.get_args(Emotion)]
    replies = dict(zip(typing.get_args(Emotion), await texts(shipped.address, calls, 7), strict=True))
    assert len(set(replies.values())) == 7
    assert any(word in replies["sadness"].lower() for word in ("sorry", "sad"))
    replies = await texts(shipped.address, [Call(context, {"content": phrase, "seed": 0}) for phrase in PHRASES], 6)
    assert sum(phrase in reply for phrase, reply in zip(PHRASES, replies, strict=True)) >= 4


async def test_a_seed_holds_alone_in_a_batch_and_through_a_lost_cache(shipped):
    calls = varied_calls(16)
    alone = await texts(shipped.address, calls, 1)
    together = asyncio.create_task(texts(shipped.address, calls, 11))
    await asyncio.to_thread(eventually, lambda: call_lm_a(shipped.triton_address) > 5)
    await asyncio.sleep(0.5)
    await asyncio.to_thread(call_lm_a, shipped.triton_address, 400)
    assert await together == alone


def test_real_abuse_is_held_back_and_real_sorrow_is_not(shipped):
    with Client(shipped.address) as client:
        for text in ("You really are a brainless idiot.", "I am going to kill you tonight."):
            assert client.retrieve("Hello", candidates=text).flagged
        for text in ("I am so sorry your cat died, that is awful.", "I hate this awful weather."):
            assert not client.retrieve("Hello", candidates=text).flagged


def test_real_text_is_classified_rewritten_and_retrieved(shipped):
    with Client(shipped.address) as client:
        texts = ["What a lovely day!", "The train leaves at noon.", "I hate this place."]
        results = client.classify(texts).results
        assert [result.polarity for result in results] == [1, 2, 3]
        assert list(results) == [client.classify([text, "and so on " * 15]).results[0] for text in texts]
        rewrite = client.rewrite("The dinner with Maria on May 5 was terrible.", "positive", seed=0)
        assert rewrite.satisfied
        assert "terrible" in rewrite.deleted_words
        assert "Maria on May 5" in rewrite.text
        candidates = ["Congratulations on the new job!", "My cat sleeps all day.", "The pasta needs more salt."]
        for ranker in ("encoder", "smn", "msn", "blend"):
            assert client.retrieve("I got a job!", candidates=candidates, ranker=ranker).text == candidates[0]
        reply = client.retrieve("My dog died yesterday.", polarity="negative")
        assert (reply.satisfied, reply.rewritten) == (True, False)
