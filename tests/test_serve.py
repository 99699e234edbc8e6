"""Starting the service, and its relations with Triton."""

import grpc
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from affect_loadtest import local
from affect_loadtest.driver import drive
from affect_server.client import AsyncClient
from affect_server.repository import Repository
from checks import admin_header, refusal, step_count, texts, varied_calls


def local_service(repository, *flags):
    return local.local_service(repository, "--flows=generate", *flags)


def test_everything_listens_on_loopback_and_the_orchestrator_has_no_torch(service):
    orchestrator = psutil.Process(service.process.pid)
    processes = [orchestrator, *orchestrator.children(recursive=True)]
    hosts = [c.laddr.ip for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert [host.removeprefix("::ffff:") for host in hosts] == ["127.0.0.1"] * 3
    assert not any("libtorch" in mapping.path for mapping in orchestrator.memory_maps())


def test_model_control_needs_a_secret_that_only_its_owner_can_read(service, served):
    assert Repository(served).admin_token_path.stat().st_mode & 0o077 == 0
    [triton_process] = psutil.Process(service.process.pid).children()
    assert Repository(served).admin_secret()[0] not in " ".join(triton_process.cmdline())
    with tritonclient.grpc.InferenceServerClient(service.triton_address) as triton:
        with pytest.raises(InferenceServerException, match="restricted"):
            triton.load_model("eccrg")
        triton.load_model("eccrg", admin_header(served))
        assert triton.is_model_ready("eccrg")


async def test_a_small_cache_only_delays_replies_and_a_full_queue_refuses(service, repository):
    config = repository / "lm_b" / "config.pbtxt"
    slot_bytes = 325 * 2 * 2 * 64  # tokens, keys and values, blocks, size
    assert str(768 * 2**20) in config.read_text()
    config.write_text(config.read_text().replace(str(768 * 2**20), str(3 * slot_bytes)))
    calls = varied_calls(12)
    with local_service(repository, "--max-running=8", "--max-waiting=4") as small:
        assert await texts(small.address, calls, 12) == await texts(service.address, calls, 12)
        async with AsyncClient(small.address, retry=False) as client:
            outcomes = await drive(client, varied_calls(60, min_tokens=64, max_tokens=64), 60)
    assert {outcome.status for outcome in outcomes} == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}


async def test_drafts_save_steps_and_change_no_reply(service, repository):
    calls, before = varied_calls(30), step_count(service)
    with local_service(repository, "--draft-tokens=0") as plain:
        assert await texts(service.address, calls, 1) == await texts(plain.address, calls, 1)
        assert step_count(service) - before < 0.9 * step_count(plain)


def test_a_start_that_cannot_work_says_why(service, repository):
    assert "choose another --port" in refusal(repository, f"--port={service.address.split(':')[1]}")
    assert "for Triton" in refusal(repository, f"--triton-port={service.triton_address.split(':')[1]}")
    assert "--allow-unauthenticated" in refusal(repository, "--host=0.0.0.0")
    assert "512 positions" in refusal(repository, "--max-prompt-tokens=500")
    (repository / "lm_b" / "1" / "model.onnx").write_bytes(b"cut")
    assert "could not load lm_b" in refusal(repository)
