"""Starting and stopping the service, and its relations with Triton."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import tiny
from affect_loadtest import local
from affect_loadtest.driver import drive
from affect_server import launcher
from affect_server.cli import main
from affect_server.client import AsyncClient, Client
from affect_server.repository import Repository
from checks import eventually, step_count, texts, varied_calls


def local_service(repository, *flags):
    return local.local_service(repository, "--flows=generate", *flags)


def admin(repository):
    return {"triton-grpc-protocol-admin-key": Repository(repository).admin_token()}


def gone(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


def refusal(*flags):
    result = subprocess.run(
        [sys.executable, "-m", "affect_server", "serve", *flags], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_leaves_no_process_or_shared_memory(repository, number):
    before = set(Path("/dev/shm").iterdir())
    with local_service(repository) as service, Client(service.address) as client:
        children = psutil.Process(service.process.pid).children(recursive=True)
        assert len(children) >= 4  # Triton and three stubs
        assert set(Path("/dev/shm").iterdir()) > before
        stream = client.stream("hi", min_tokens=64)
        next(stream)
        service.process.send_signal(number)
        if number == signal.SIGINT:
            assert list(stream)[-1].output_token_count == 64  # a reply under way finishes
            assert service.process.wait(20) == 0
    eventually(lambda: gone(children) and set(Path("/dev/shm").iterdir()) <= before, timeout_s=20)


def test_the_service_exits_with_the_cause_if_triton_dies(repository, capfd):
    before = set(Path("/dev/shm").iterdir())
    with local_service(repository) as service:
        triton, *stubs = psutil.Process(service.process.pid).children(recursive=True)
        triton.kill()
        assert service.process.wait(20) == 1
    assert "Triton exited" in capfd.readouterr().err
    eventually(lambda: gone(stubs) and set(Path("/dev/shm").iterdir()) <= before)


def test_a_dead_stub_fails_calls_and_then_the_service(repository):
    with local_service(repository) as service, Client(service.address) as client:
        psutil.Process(service.process.pid).children(recursive=True)[-1].kill()
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            client.generate("hi")
        assert service.process.wait(40) == 1


async def test_a_reply_finishes_unchanged_when_an_external_triton_loses_its_models(repository):
    calls = varied_calls(40)
    with local_service(repository) as owner, local_service(repository, f"--triton={owner.triton_address}") as service:
        expected = await texts(service.address, calls, 4)
        disturbed = asyncio.create_task(texts(service.address, calls, 4))
        await asyncio.sleep(0.05)
        with tritonclient.grpc.InferenceServerClient(owner.triton_address) as triton:
            triton.unload_model("eccrg_1_1_1", admin(repository))
            triton.unload_model("lm_b", admin(repository))
        assert not disturbed.done()
        assert await disturbed == expected


def test_everything_listens_on_loopback_and_the_orchestrator_has_no_torch(service):
    orchestrator = psutil.Process(service.process.pid)
    processes = [orchestrator, *orchestrator.children(recursive=True)]
    hosts = [c.laddr.ip for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert [host.removeprefix("::ffff:") for host in hosts] == ["127.0.0.1"] * 2
    assert not any("libtorch" in mapping.path for mapping in orchestrator.memory_maps())


def test_model_control_needs_a_secret_that_only_its_owner_can_read(service, exported):
    assert Repository(exported).admin_token_path.stat().st_mode & 0o077 == 0
    [triton_process] = psutil.Process(service.process.pid).children()
    assert Repository(exported).admin_token() not in " ".join(triton_process.cmdline())
    with tritonclient.grpc.InferenceServerClient(service.triton_address) as triton:
        with pytest.raises(InferenceServerException, match="restricted"):
            triton.load_model("eccrg")
        triton.load_model("eccrg", admin(exported))
        assert triton.is_model_ready("eccrg")


async def test_replies_stay_on_their_versions_when_triton_loads_newer_ones(
    inputs, language_model, labeller, repository
):
    calls = varied_calls(8)
    tiny.train_ecc_layer(inputs, language_model, labeller, repository.parent / "other", "--steps", 2)
    with local_service(repository) as service:
        before = await texts(service.address, calls, 4)
        tiny.run(
            "export", "--checkpoint", repository.parent / "other", "--repository", repository, "--models", "ecc_layer"
        )
        with tritonclient.grpc.InferenceServerClient(service.triton_address) as triton:
            triton.load_model("ecc_layer", admin(repository))
            assert triton.is_model_ready("ecc_layer", "2")
        assert await texts(service.address, calls, 4) == before
        # A second orchestrator on the same Triton takes the newest set.
        with (
            local_service(repository, f"--triton={service.triton_address}") as second,
            Client(second.address) as client,
        ):
            assert client.generate("hi").model_versions["ecc_layer"] == 2
            old, new = await asyncio.gather(texts(service.address, calls, 4), texts(second.address, calls, 4))
            assert old == before != new


async def test_a_small_cache_only_delays_replies_and_a_full_queue_refuses(service, repository):
    config = repository / "lm_b" / "config.pbtxt"
    slot_bytes = 325 * 2 * 2 * 64  # tokens, keys and values, blocks, size
    assert str(768 * 2**20) in config.read_text()
    config.write_text(config.read_text().replace(str(768 * 2**20), str(3 * slot_bytes)))
    calls = varied_calls(12)
    with local_service(repository, "--max-running=8", "--max-waiting=4") as small:
        assert await texts(small.address, calls, 12) == await texts(service.address, calls, 12)
        async with AsyncClient(small.address) as client:
            outcomes = await drive(client, varied_calls(60, min_tokens=64, max_tokens=64), 60)
    assert {outcome.status for outcome in outcomes} == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}


async def test_drafts_save_steps_and_change_no_reply(service, repository):
    calls, before = varied_calls(30), step_count(service)
    with local_service(repository, "--draft-tokens=0") as plain:
        assert await texts(service.address, calls, 1) == await texts(plain.address, calls, 1)
        assert step_count(service) - before < 0.9 * step_count(plain)


def test_a_start_that_cannot_work_says_why(service, repository):
    common = f"--repository={repository}", "--port=0"
    assert "choose another --port" in refusal(*common, f"--port={service.address.split(':')[1]}")
    assert "cannot use --triton-port" in refusal(*common, f"--triton-port={service.triton_address.split(':')[1]}")
    assert "--allow-unauthenticated" in refusal(*common, "--host=0.0.0.0")
    assert "512 positions" in refusal(*common, "--max-prompt-tokens=500")
    (repository / "lm_b" / "1" / "model.onnx").write_bytes(b"cut")
    assert "could not load lm_b version 1" in refusal(*common)


@pytest.mark.parametrize(
    ("target", "name", "value", "cause"),
    [
        (launcher.platform, "libc_ver", lambda: ("glibc", "2.31"), "glibc 2.35"),
        (launcher.platform, "libc_ver", lambda: ("", ""), "needs Linux"),
        (np, "__version__", "2.1.0", "numpy<2"),
    ],
)
def test_an_unsupported_platform_is_told_what_to_do(monkeypatch, capsys, tmp_path, target, name, value, cause):
    monkeypatch.setattr(target, name, value)
    assert main(["serve", f"--repository={tmp_path}"]) == 1
    message = capsys.readouterr().err
    assert cause in message
    assert "--triton HOST:PORT" in message
