"""Checks on a running service that the tiny models and the shipped weights both have to pass."""

import contextlib
import random
import subprocess
import sys
import time
import typing

import grpc
import numpy as np
import psutil
import tritonclient.grpc

from affect_loadtest.drills.kills import process_of
from affect_loadtest.driver import Call, drive
from affect_loadtest.prompts import PHRASES, sentence
from affect_server.client import AsyncClient, Emotion
from affect_server.launcher import claim
from affect_server.repository import Repository
from affect_server.step import Field
from affect_server.triton import ADMIN_HEADER


def varied_calls(count, **options):
    rng = random.Random(count)
    return [
        Call(
            [sentence(rng) for _ in range(rng.choice([1, 1, 2, 6]))],
            {
                "seed": at,
                "emotion": rng.choice([None, *typing.get_args(Emotion)]),
                "content": rng.choice([None, rng.choice(PHRASES)]),
                "temperature": rng.choice([0, 1, 1.5]),
                "repetition_penalty": rng.choice([1, 1.3]),
                "min_tokens": 12,
                "max_tokens": rng.randint(12, 30),
                **options,
            },
            stream=at % 2 == 0,
        )
        for at in range(count)
    ]


async def texts(address, calls, concurrency):
    async with AsyncClient(address, retry=False) as client:
        outcomes = await drive(client, calls, concurrency)
    assert [outcome.status for outcome in outcomes] == [grpc.StatusCode.OK] * len(calls)
    return [outcome.response.text for outcome in outcomes]


def call_lm_a(address, max_dialogue=8):
    """Send LM_A a step that does nothing, as another orchestrator might. Returns how many slots are held.

    A `max_dialogue` above any before makes it reallocate, so it loses every reply's cache.
    """
    sequences = np.zeros((1, len(Field)), np.int64)
    sequences[0, Field.MAX_DIALOGUE] = max_dialogue
    inputs = [
        tritonclient.grpc.InferInput("sequences", sequences.shape, "INT64").set_data_from_numpy(sequences),
        tritonclient.grpc.InferInput("tokens", (0, 5), "INT32").set_data_from_numpy(np.zeros((0, 5), np.int32)),
    ]
    with tritonclient.grpc.InferenceServerClient(address) as triton:
        return triton.infer("lm_a", inputs).as_numpy("held_slots")[0]


def step_count(service):
    return service.metric("batch_size_count", model="eccrg")


def admin_header(repository):
    return {ADMIN_HEADER: Repository(repository).admin_secret()[0]}


@contextlib.contextmanager
def frozen(service, model):
    """Holds up whatever needs the model. Its graph is hidden, so that it cannot be replaced meanwhile."""
    process = process_of(service, model)
    [graph] = (service.repository / model).glob("*/model.onnx")
    hidden = graph.rename(graph.with_suffix(".hidden"))
    process.suspend()
    try:
        yield
    finally:
        hidden.rename(graph)
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


@contextlib.contextmanager
def standalone_triton(repository, *flags, port=0):
    """Its address and its `tritonserver` process."""
    port = claim(port)
    command = [sys.executable, "-m", "affect_server", "triton", f"--repository={repository}", f"--port={port}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            assert any("Triton is ready" in line for line in process.stdout)
            yield f"127.0.0.1:{port}", psutil.Process(process.pid).children()[0]
        finally:
            process.terminate()


def refusal(repository, *flags):
    command = [sys.executable, "-m", "affect_server", "serve", f"--repository={repository}", "--port=0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def eventually(condition, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
