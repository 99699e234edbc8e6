"""The engine and scheduler over a fake decoder that keeps real slot accounts."""

import asyncio
import random

import pytest

from affect_server.engine import Engine
from affect_server.errors import BackendError
from affect_server.prompt import Prompt
from affect_server.reply import Reply, Request, Sampling
from affect_server.scheduler import Limits, Scheduler
from counting import CountingDecoder


@pytest.fixture
async def start(encoder):
    started = []

    def start_engine(decoder, **limits):
        engine = Engine(Scheduler(Limits(**limits), 0), decoder)
        started.append((engine, decoder, asyncio.create_task(engine.run())))

        async def ask(first, count, hang_up_after=None):
            reply = Reply(Request(Prompt((1, 2, first)), Sampling(0, count)), encoder.tokenizer, ())
            pieces = engine.generate(reply)
            async for _ in pieces:
                if hang_up_after and len(reply.tokens) >= hang_up_after:
                    await pieces.aclose()
            return reply.tokens

        return ask

    yield start_engine
    for engine, decoder, task in started:
        await engine.close()
        await task
        assert not decoder.slots.held


async def test_a_new_request_joins_at_the_next_step(start):
    decoder = CountingDecoder()
    ask = start(decoder, draft_tokens=0)
    first = asyncio.create_task(ask(10, 8))
    while len(decoder.steps) < 2:
        await asyncio.sleep(0)
    started = len(decoder.steps)
    assert await ask(30, 2) == [31, 32]
    assert await first == list(range(11, 19))
    assert decoder.steps[started : started + 2] == [[(started + 2, 1), (0, 3)], [(started + 3, 1), (3, 1)]]


async def test_prefill_is_spread_over_steps_but_one_prompt_always_starts(start):
    decoder = CountingDecoder()
    ask = start(decoder, max_prefill_tokens=2, draft_tokens=0)
    await asyncio.gather(ask(10, 3), ask(20, 3))
    assert decoder.steps[:2] == [[(0, 3)], [(3, 1), (0, 3)]]


async def test_a_backlog_starts_in_cohorts(start):
    decoder = CountingDecoder(capacity=15)
    ask = start(decoder, max_running=9, draft_tokens=0)
    await asyncio.gather(*(ask(10, 2 + at % 9) for at in range(15)))
    assert [count for step in decoder.steps if (count := step.count((0, 3)))] == [9, 3, 3]


async def test_right_drafts_save_steps_and_none_goes_past_max_tokens(start):
    decoder = CountingDecoder()
    assert await start(decoder)(40, 9) == list(range(41, 50))
    assert decoder.steps[:4] == [[(0, 3)], [(3, 5)], [(6, 5)], [(9, 2)]]


async def test_a_reply_that_fails_its_steps_takes_no_other_with_it(start):
    decoder = CountingDecoder()
    decoder.fail = lambda step: 23 in step.tokens[:, 0]
    ask = start(decoder, draft_tokens=0)
    first, poisoned, last = await asyncio.gather(ask(10, 6), ask(20, 6), ask(30, 6), return_exceptions=True)
    assert (first, last) == (list(range(11, 17)), list(range(31, 37)))
    assert isinstance(poisoned, BackendError)


async def test_a_backend_that_never_recovers_fails_all_who_wait(start):
    async def recover():
        raise BackendError("still down")

    decoder = CountingDecoder()
    decoder.fail, decoder.recover = lambda step: True, recover
    ask = start(decoder, max_running=1)
    assert list(map(str, await asyncio.gather(ask(10, 2), ask(20, 2), return_exceptions=True))) == ["still down"] * 2


async def test_slots_left_in_a_lost_backend_are_freed_by_its_first_step_back(start):
    async def recover():
        raise BackendError("still down")

    decoder = CountingDecoder()
    decoder.fail, decoder.recover = lambda step: len(decoder.steps) > 1, recover
    ask = start(decoder, draft_tokens=0)
    await asyncio.gather(ask(10, 5), ask(20, 5), return_exceptions=True)
    await asyncio.sleep(0.1)
    assert len(decoder.slots.held) == 2
    assert len(decoder.steps) <= 4  # it does not keep trying
    decoder.fail = lambda step: False
    assert await ask(30, 2) == [31, 32]
    await asyncio.sleep(0.1)
    assert not decoder.slots.held


@pytest.mark.parametrize("seed", range(5))
async def test_replies_survive_a_small_cache_evictions_failed_steps_and_cancels(start, seed):
    rng, decoder = random.Random(seed), CountingDecoder(capacity=4)

    def disturb(step):
        if decoder.slots.held and rng.random() < 0.1:
            decoder.slots.release(rng.choice(list(decoder.slots.held)))
        return len(decoder.steps) in (3, 9, 14)

    decoder.fail = disturb
    ask = start(decoder, max_running=6)
    asked = [(rng.randrange(33, 80), rng.randint(1, 9), rng.choice([None, None, 2])) for _ in range(20)]
    for (first, count, hang_up), tokens in zip(
        asked, await asyncio.gather(*(ask(*each) for each in asked)), strict=True
    ):
        assert tokens == list(range(first + 1, first + 1 + (len(tokens) if hang_up else count)))
