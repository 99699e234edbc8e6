"""The engine and scheduler over a fake decoder that keeps real slot accounts."""

import asyncio
import random

import pytest

from affect_server import engine as engine_module
from affect_server.backend.slots import SlotTable
from affect_server.engine import Engine
from affect_server.errors import BackendError, OverloadedError
from affect_server.prompt import Prompt
from affect_server.reply import Reply, Request, Sampling
from affect_server.scheduler import Limits, Scheduler
from affect_server.step import Field, Result, Status


class CountingDecoder:
    """The next token is the last one plus 1. Of its drafts, the first two are right."""

    def __init__(self, capacity=8):
        self.slots = SlotTable(capacity, idle_expiry_s=60)
        self.capacity = capacity
        self.steps = []
        self.fail = lambda: False

    async def load(self):
        pass

    async def infer(self, step):
        table, end, results = step.sequences.tolist(), 0, []
        self.steps.append([(fields[Field.POSITION], fields[Field.TOKEN_COUNT]) for fields in table])
        await asyncio.sleep(0)
        if self.fail():
            raise BackendError("down")
        for fields in table:
            key, position, count, draft_count = fields[:4]
            tokens, end = step.tokens[end : end + count, 0].tolist(), end + count
            if not count:
                self.slots.release(key)
            elif slot := self.slots.resume(key, position, 0) if position else self.slots.open(key, 0):
                slot.tokens += tokens
                last, *drafts = tokens[-1 - draft_count :]
                sampled = [last + 1]
                sampled += [draft + 1 for at, draft in enumerate(drafts, 1) if draft == last + at]
                proposed = [sampled[-1] + 1, sampled[-1] + 2, 0, 0][: fields[Field.DRAFTS_WANTED]]
                results.append(Result(Status.OK, sampled, proposed))
            else:
                results.append(Result(Status.MISS if position else Status.FULL, [], []))
        assert sorted(self.slots.free + [slot.index for slot in self.slots.held.values()]) == list(range(self.capacity))
        return results


@pytest.fixture
async def start(encoder, monkeypatch):
    monkeypatch.setattr(engine_module, "RETRY_DELAYS_S", (0, 0, 0))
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
        engine.close()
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


async def test_right_drafts_save_steps_and_none_goes_past_max_tokens(start):
    decoder = CountingDecoder()
    assert await start(decoder)(40, 9) == list(range(41, 50))
    assert decoder.steps[:4] == [[(0, 3)], [(3, 5)], [(6, 5)], [(9, 2)]]


async def test_a_full_queue_refuses_at_once(start):
    ask = start(CountingDecoder(), max_running=1, max_waiting=1)
    first, second, third = await asyncio.gather(*(ask(10, 2) for _ in range(3)), return_exceptions=True)
    assert first == second == [11, 12]
    assert isinstance(third, OverloadedError)


async def test_a_backend_that_stays_down_fails_the_reply(start):
    decoder = CountingDecoder()
    decoder.fail = lambda: True
    with pytest.raises(BackendError):
        await start(decoder)(10, 2)
    assert decoder.steps.count([(0, 3)]) == 4


@pytest.mark.parametrize("seed", range(5))
async def test_replies_survive_a_small_cache_evictions_failed_steps_and_cancels(start, seed):
    rng, decoder = random.Random(seed), CountingDecoder(capacity=4)

    def disturb():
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


def test_idle_slots_expire_and_positions_are_checked():
    slots = SlotTable(2, idle_expiry_s=10)
    slots.open(1, now=0)
    slots.open(2, now=0).tokens = [7, 8, 9]
    assert slots.open(3, now=0) is None
    assert slots.resume(2, 4, now=8) is None
    assert slots.resume(2, 2, now=8).tokens == [7, 8]
    slots.expire(now=11)
    assert (list(slots.held), slots.free) == ([2], [0])
