"""Deaths of Triton, its stubs and the orchestrator; and slow callers."""

import asyncio
import signal
import time
from pathlib import Path

import grpc
import psutil
import pytest
import tritonclient.grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from affect_loadtest.drills.kills import process_of
from affect_loadtest.local import local_service
from affect_server import launcher
from affect_server.client import AsyncClient, Client
from affect_server.repository import Repository
from checks import admin_header, call_lm_a, eventually, texts, varied_calls
from tiny_rdr import ask_about


def gone(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


def serving(service):
    with grpc.insecure_channel(service.address) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return response.status == health_pb2.HealthCheckResponse.SERVING


async def accepted(service, count):
    await asyncio.to_thread(
        eventually, lambda: service.metric("calls_total") + service.metric("calls_under_way") >= count
    )


@pytest.fixture(scope="module")
def sturdy(copy_settled):
    with local_service(copy_settled()) as service:
        yield service


@pytest.mark.parametrize("victim", ["lm_a", "ecc_layer", "lm_b", "screener", "triton"])
async def test_open_streams_go_on_unchanged_after_a_kill(sturdy, victim):
    calls = varied_calls(60, min_tokens=64, max_tokens=64)
    expected, before = await texts(sturdy.address, calls, 8), sturdy.metric("restarts_total", model=victim)
    disturbed = asyncio.create_task(texts(sturdy.address, calls, 8))
    await asyncio.sleep(0.1)
    process_of(sturdy, victim).kill()
    assert not disturbed.done()
    assert await disturbed == expected
    assert sturdy.metric("restarts_total", model=victim) == before + 1
    eventually(lambda: serving(sturdy), timeout_s=30)


@pytest.mark.parametrize("victim", ["retriever", "discriminator", "matcher", "affective_generator"])
def test_retrieval_goes_on_after_a_kill(sturdy, victim):
    with Client(sturdy.address, retry=False) as client:
        expected = client.retrieve(ask_about("soup"), polarity="positive", seed=0)
        process_of(sturdy, victim).kill()
        assert client.retrieve(ask_about("soup"), polarity="positive", seed=0) == expected
    eventually(lambda: serving(sturdy))


def test_an_idle_service_notices_a_dead_stub_and_revives_it(sturdy):
    process_of(sturdy, "neutral_generator").kill()
    eventually(lambda: not serving(sturdy), timeout_s=3)
    eventually(lambda: serving(sturdy))


def test_a_frozen_triton_is_noticed_and_then_replaced(sturdy):
    triton = process_of(sturdy, "triton")
    triton.suspend()
    eventually(lambda: not serving(sturdy), timeout_s=3)
    with Client(sturdy.address, retry=False) as client:
        assert client.generate("hi").text
    assert gone([triton])


async def test_an_external_triton_may_restart_or_lose_its_models(settled):
    repository, calls = Repository(settled), varied_calls(60, min_tokens=64, max_tokens=64)
    port, (secret, _) = launcher.claim(0), repository.admin_secret()
    async with launcher.embedded_triton(repository, launcher.Launch(port), secret, None) as first:
        with local_service(settled, "--flows=generate", f"--triton=127.0.0.1:{port}") as service:
            expected = await texts(service.address, calls, 8)
            disturbed = asyncio.create_task(texts(service.address, calls, 8))
            await asyncio.sleep(0.1)
            first.process.kill()
            await asyncio.to_thread(eventually, lambda: not serving(service), 3)
            assert not disturbed.done()
            async with launcher.embedded_triton(repository, launcher.Launch(port), secret, None):
                assert await disturbed == expected
                with tritonclient.grpc.InferenceServerClient(service.triton_address) as triton:
                    for model in ("eccrg_1_1_1", "lm_b", "screener"):
                        triton.unload_model(model, admin_header(settled))
                assert await texts(service.address, calls, 8) == expected
                eventually(lambda: serving(service))


async def test_sigterm_drains_the_queue_and_waits_for_no_health_watcher(settled):
    with (
        local_service(settled, "--flows=generate", "--max-running=1") as service,
        grpc.insecure_channel(service.address) as channel,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        replies = asyncio.create_task(texts(service.address, varied_calls(30, min_tokens=64, max_tokens=64), 30))
        await accepted(service, 30)
        service.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert len(await replies) == 30
        assert service.process.wait(10) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_stopping_under_load_leaves_no_process_or_shared_memory(settled, number):
    before = set(Path("/dev/shm").iterdir())
    with local_service(settled, "--flows=generate", "--max-running=4") as service:
        children = service.triton_processes()
        assert len(children) >= 5  # Triton and four stubs
        assert set(Path("/dev/shm").iterdir()) > before
        async with AsyncClient(service.address, retry=False) as client:
            replies = asyncio.gather(*(client.generate("hi", min_tokens=64) for _ in range(64)), return_exceptions=True)
            await accepted(service, 64)
            if number == signal.SIGKILL:
                process_of(service, "lm_b").suspend()  # as one that hangs, and so never notices
            service.process.send_signal(number)
            assert any(isinstance(reply, grpc.RpcError) for reply in await replies) == (number == signal.SIGKILL)
    eventually(lambda: gone(children) and set(Path("/dev/shm").iterdir()) <= before, timeout_s=20)


async def test_a_killed_orchestrators_cache_expires(settled):
    config = settled / "lm_a" / "config.pbtxt"
    config.write_text(config.read_text().replace('"60"', '"2"'))
    with local_service(settled, "--flows=generate") as owner:
        with local_service(settled, "--flows=generate", f"--triton={owner.triton_address}") as guest:
            replies = asyncio.create_task(texts(guest.address, varied_calls(200, min_tokens=64, max_tokens=64), 32))
            await asyncio.to_thread(eventually, lambda: call_lm_a(owner.triton_address) > 8)
            guest.process.kill()
            replies.cancel()
        assert call_lm_a(owner.triton_address) > 0
        time.sleep(1.2)
        eventually(lambda: owner.metric("cache_slots", model="lm_a") == 0)


async def test_a_reader_that_never_reads_holds_up_nobody(settled):
    with local_service(settled, "--flows=generate", "--max-running=1", "--max-waiting=0") as service:
        # With a window of one byte, the server cannot finish even its first message.
        options = [("grpc.http2.lookahead_bytes", 1), ("grpc.http2.bdp_probe", 0)]
        async with grpc.aio.insecure_channel(service.address, options) as channel:
            stalled = channel.unary_stream("/affect.v1.AffectService/StreamGenerate")(b"\n\x02hi*\x020@")
            await asyncio.to_thread(eventually, lambda: service.metric("first_token_seconds_count") == 1)
            assert service.metric("calls_total") == 0
            assert len(await texts(service.address, varied_calls(3), 1)) == 3
            assert len([message async for message in stalled]) > 1
