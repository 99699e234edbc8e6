"""Admission: on a simulated clock, and then through gRPC."""

import asyncio
import contextlib
import random
from collections import Counter, deque

import grpc
import pytest

from affect_loadtest.local import local_service
from affect_server.admission import MAX_CHARACTERS, Lane
from affect_server.client import AsyncClient
from affect_server.errors import OverloadedError
from checks import eventually, frozen


def hold(lane, count, deadline_s=None):
    places = contextlib.ExitStack()
    for _ in range(count):
        places.enter_context(lane.admitted(deadline_s))
    return places


def overloaded(deadline_s, spread=0):
    """Calls a second that end in time, and that expire, at four times capacity.

    Up to 32 calls share steps of 10 ms and 3 ms for each, and a call needs 16 steps: about 19 a second. The first 15 s
    do not count, since a new lane does not know its pace.
    """
    rng, now, due, calls, ended = random.Random(0), 0.0, 0.0, [], Counter()
    lane = Lane("simulated", 32, 288, lambda: now)
    while now < 315:
        while due <= now:
            with contextlib.suppress(OverloadedError):
                steps = 16 + rng.randint(-spread, spread)
                calls.append({"place": hold(lane, 1, deadline_s), "steps": steps, "deadline": now + deadline_s})
            due += rng.expovariate(4 * 19)
        now += 0.01 + 0.003 * len(calls[:32])
        for call in calls[:32]:
            call["steps"] -= 1
        for call in [call for call in calls if not call["steps"] or call["deadline"] < now]:
            ended[call["deadline"] >= now] += now > 15
            calls.remove(call)
            call["place"].close()
    return ended[True] / 300, ended[False] / 300


@pytest.mark.parametrize("deadline_s", [1, 2.5, 5, 60])
def test_goodput_holds_at_four_times_capacity_whatever_the_deadline(deadline_s):
    """A deadline of 1 s allows only smaller batches."""
    goodput, expired = overloaded(deadline_s)
    assert goodput > (0.9 if deadline_s > 2 else 0.7) * 32 / (16 * 0.106)
    assert expired < 0.05 * goodput


def test_most_admitted_calls_meet_a_tight_deadline_when_their_lengths_vary():
    goodput, expired = overloaded(1.5, spread=13)
    assert expired < 0.3 * goodput


@pytest.mark.parametrize(("cohort", "outcome"), [(1, contextlib.nullcontext()), (32, pytest.raises(OverloadedError))])
def test_a_call_may_queue_behind_calls_that_end_in_turn_but_not_behind_a_batch_just_begun(cohort, outcome):
    """Either way, 32 calls are at work and each takes 3 s."""
    now = 0
    lane = Lane("simulated", 32, 288, lambda: now)
    cohorts = deque(hold(lane, cohort) for _ in range(32 // cohort))
    for _ in range(256 // cohort):
        now += 3 * cohort / 32
        cohorts.popleft().close()
        cohorts.append(hold(lane, cohort))
    with outcome, hold(lane, 1, deadline_s=5):
        assert lane.count == 33


def test_a_caller_whose_calls_all_expire_does_not_get_others_refused():
    now = 0
    lane = Lane("simulated", 32, 288, lambda: now)
    for _ in range(100):
        with hold(lane, 8, deadline_s=0.5):
            now += 0.5
    with hold(lane, 8, deadline_s=0.5), hold(lane, 8, deadline_s=2):
        assert lane.count == 16


def test_a_lane_bounds_the_text_under_way_but_takes_the_largest_call():
    lane = Lane("simulated", 8, 8)
    with (
        lane.admitted(None, 1),
        lane.admitted(None, 2 * MAX_CHARACTERS),
        pytest.raises(OverloadedError, match="full"),
        lane.admitted(None, MAX_CHARACTERS),
    ):
        pass
    assert lane.count == 0


@pytest.fixture(scope="module")
def small(copy_settled):
    with local_service(copy_settled(), "--max-running=1", "--max-waiting=3", "--max-retrieval-calls=2") as service:
        yield service


async def test_a_full_lane_refuses_with_a_hint_and_leaves_the_others_open(small):
    async with AsyncClient(small.address, retry=False) as client, AsyncClient(small.address) as retrying:
        with frozen(small, "screener"):
            held = asyncio.gather(
                *(client.generate("hi") for _ in range(4)),
                *(client.rewrite("The soup was awful.", "positive") for _ in range(2)),
            )
            await asyncio.to_thread(eventually, lambda: small.metric("calls_under_way") == 6)
            for call in (client.generate("hi"), client.retrieve("hi", polarity="positive")):
                with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED") as raised:
                    await call
                assert (
                    f"retry in {raised.value.trailing_metadata()['grpc-retry-pushback-ms']} ms"
                    in raised.value.details()
                )
            assert (await client.classify("The soup was great.")).results
            refused = small.metric("calls_total", code="RESOURCE_EXHAUSTED")
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                await retrying.generate("hi")
            assert small.metric("calls_total", code="RESOURCE_EXHAUSTED") == refused + 4  # the published policy
        await held
        await asyncio.to_thread(eventually, lambda: small.metric("serving"))


async def test_a_call_that_expires_in_the_queue_costs_no_work(small):
    async with AsyncClient(small.address) as patient, AsyncClient(small.address, 0.1, retry=False) as hasty:
        before = small.metric("batch_size_sum", model="eccrg")
        with frozen(small, "lm_a"):
            first = asyncio.create_task(patient.generate("hi", max_tokens=1))
            await asyncio.to_thread(eventually, lambda: small.metric("calls_under_way") == 1)
            expired = await asyncio.gather(*(hasty.generate("hi") for _ in range(3)), return_exceptions=True)
            await asyncio.to_thread(eventually, lambda: small.metric("calls_under_way") == 1)
        await first
    assert {error.code() for error in expired} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    assert small.metric("batch_size_sum", model="eccrg") == before + 1
