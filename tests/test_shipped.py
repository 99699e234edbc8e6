"""The shipped weights, from an empty repository to replies. This downloads gpt2-medium unless it is cached."""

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
from affect_server.client import Emotion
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
    assert repository.missing_parts() == list(PARTS)
    with local_service(repository.root) as service:
        yield service
    shutil.rmtree(repository.root)


def test_the_weights_fit_their_budget():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 20e6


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
    await asyncio.to_thread(eventually, lambda: call_lm_a(shipped) > 5)
    await asyncio.sleep(0.5)
    await asyncio.to_thread(call_lm_a, shipped, 400)
    assert await together == alone
