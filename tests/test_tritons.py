"""Two orchestrators in front of two Tritons, each a process of its own."""

import asyncio
import contextlib

import pytest
import tritonclient.grpc

from affect_loadtest.local import local_service
from affect_server.cli import main
from affect_server.client import AsyncClient, Client
from checks import call_lm_a, eventually, standalone_triton, texts, varied_calls

CALLS = varied_calls(48, min_tokens=64, max_tokens=64)
SOUP = "The soup was awful."


@pytest.fixture(scope="module")
def cluster(copy_settled):
    """The repository, the Tritons' processes by address, the orchestrators, and the stack that ends them."""
    root = copy_settled()
    with contextlib.ExitStack() as stack:
        tritons = dict(stack.enter_context(standalone_triton(root)) for _ in range(2))
        services = [stack.enter_context(local_service(root, "--triton", *tritons)) for _ in range(2)]
        yield root, tritons, services, stack


def run_count(address, model):
    with tritonclient.grpc.InferenceServerClient(address) as triton:
        return sum(each.execution_count for each in triton.get_inference_statistics(model).model_stats)


def is_loaded(address, model, number):
    with tritonclient.grpc.InferenceServerClient(address) as triton:
        return triton.is_model_ready(model, str(number))


async def everything(service):
    async with AsyncClient(service.address, retry=False) as client:
        rewrites = asyncio.gather(*(client.rewrite(SOUP, "positive", seed=seed) for seed in range(12)))
        return await texts(service.address, CALLS, 8), [each.text for each in await rewrites]


async def test_both_tritons_get_work_and_a_reply_stays_on_one(cluster, service):
    _, tritons, services, _ = cluster
    before = [run_count(address, "eccrg_1_1_1") for address in tritons]
    assert await asyncio.gather(*map(everything, services)) == [await everything(service)] * 2
    steps = [run_count(address, "eccrg_1_1_1") - count for address, count in zip(tritons, before, strict=True)]
    assert min(steps) > max(steps) / 3
    assert [each.metric("triton_errors_total") for each in services] == [0, 0]

    before = [run_count(address, "eccrg_1_1_1") for address in tritons]
    await texts(services[0].address, CALLS[:1], 1)
    steps = [run_count(address, "eccrg_1_1_1") - count for address, count in zip(tritons, before, strict=True)]
    assert min(steps) == 0 < max(steps)


def test_a_client_sends_each_call_to_the_next_address_of_its_server(cluster):
    _, _, services, _ = cluster
    before = [each.metric("calls_total", rpc="Classify") for each in services]
    with Client("ipv4:" + ",".join(each.address for each in services)) as client:
        for _ in range(40):
            client.classify(SOUP)
    assert all(each.metric("calls_total", rpc="Classify") >= n + 10 for each, n in zip(services, before, strict=True))


def test_a_swap_reaches_every_orchestrator_and_triton(cluster, exported):
    root, tritons, services, _ = cluster
    where = f"--server={services[0].address}", f"--repository={root}"
    for arguments, number in ((["publish", "ecc_layer", str(exported / "ecc_layer" / "1")], 2), (["rollback"], 1)):
        assert main(["models", *arguments, *where]) == 0
        with Client(services[1].address, retry=False) as client:
            eventually(lambda n=number: client.generate("hi").model_versions["ecc_layer"] == n)
        assert all(is_loaded(address, "ecc_layer", number) for address in tritons)
        eventually(lambda n=number: not any(is_loaded(address, "ecc_layer", 3 - n) for address in tritons))


async def test_a_triton_that_answers_heartbeats_but_fails_steps_fails_no_request(settled, copy_settled, service):
    broken = copy_settled()
    config = broken / "lm_b" / "config.pbtxt"
    config.write_text(config.read_text().replace(str(768 * 2**20), "5000"))  # not even one reply fits
    with (
        standalone_triton(settled) as (good, _),
        standalone_triton(broken) as (bad, _),
        local_service(settled, "--flows=generate", "--triton", good, bad) as both,
    ):
        assert await texts(both.address, CALLS, 8) == await texts(service.address, CALLS, 8)
        assert both.metric("triton_errors_total") > 0


@pytest.mark.parametrize("fault", ["suspend", "kill"])
async def test_losing_a_triton_fails_no_request_and_it_is_used_again_once_back(cluster, fault):
    root, tritons, services, stack = cluster
    address, process = next(iter(tritons.items()))
    expected, before = await everything(services[0]), run_count(address, "eccrg_1_1_1")
    disturbed = asyncio.gather(*map(everything, services))
    await asyncio.to_thread(eventually, lambda: run_count(address, "eccrg_1_1_1") > before + 4)
    getattr(process, fault)()
    try:
        assert await asyncio.wait_for(disturbed, 45) == [expected] * 2
        assert [main(["health", f"--server={each.address}"]) for each in services] == [0, 0]
        eventually(lambda: services[0].metric("triton_up") == 1)
    finally:
        if fault == "suspend":
            process.resume()
    if fault == "kill":
        stack.enter_context(standalone_triton(root, port=int(address.rpartition(":")[2])))
    eventually(lambda: is_loaded(address, "eccrg_1_1_1", 1), 60)
    eventually(lambda: call_lm_a(address) == 0, 30)  # long before they would expire
    before = run_count(address, "eccrg_1_1_1")
    with Client(services[0].address, retry=False) as client:
        eventually(lambda: client.generate("hi", min_tokens=64) and run_count(address, "eccrg_1_1_1") > before + 20, 60)
