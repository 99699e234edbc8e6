"""Seeded property tests of the scheduler's and the cache's accounts."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tiny
from affect_server.backend.slots import SlotTable
from affect_server.prompt import Prompt
from affect_server.reply import Reply, Request, Sampling
from affect_server.scheduler import Limits, Scheduler
from affect_server.step import Field
from counting import CountingDecoder

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200, stateful_step_count=60)
TOKENIZER = tiny.make_tokenizer()


def whole(slots, capacity):
    return sorted(slots.free + [slot.index for slot in slots.held.values()]) == list(range(capacity))


class Scheduling(RuleBasedStateMachine):
    """Arrivals, cancels and evictions come at any time, also in the middle of a step; and steps fail."""

    @initialize(
        slots=st.integers(1, 5),
        running=st.integers(1, 6),
        prefill=st.integers(1, 20),
        drafts=st.sampled_from([0, 3, 16]),
    )
    def start(self, slots, running, prefill, drafts):
        self.limits = Limits(max_running=running, max_prefill_tokens=prefill, draft_tokens=drafts)
        self.scheduler, self.decoder = Scheduler(self.limits, 0), CountingDecoder(slots)
        self.wanted, self.batch, self.now, self.given_up = [], None, 0.0, set()

    @rule(first=st.integers(33, 80), length=st.integers(1, 8), count=st.integers(1, 9))
    def arrive(self, first, length, count):
        self.wanted.append(Reply(Request(Prompt((1,) * length + (first,)), Sampling(0, count)), TOKENIZER, ()))
        self.scheduler.add(self.wanted[-1])

    @precondition(lambda self: self.wanted)
    @rule(at=st.integers(0))
    def cancel(self, at):
        self.scheduler.remove(self.wanted.pop(at % len(self.wanted)))

    @precondition(lambda self: self.decoder.slots.held)
    @rule(at=st.integers(0))
    def evict(self, at):
        held = list(self.decoder.slots.held)
        self.decoder.slots.release(held[at % len(held)])

    @precondition(lambda self: not self.batch)
    @rule()
    def begin_step(self):
        self.now += 1
        self.batch = self.scheduler.next_batch(self.now)
        if self.batch:
            rows = self.batch.step.sequences
            assert len(set(rows[:, Field.ID])) == len(rows)
            assert rows[:, Field.TOKEN_COUNT].sum() == len(self.batch.step.tokens)
            prefills = [reply.prefill_size() for reply in self.batch.replies if not reply.cached]
            assert len(prefills) == 1 or sum(prefills) <= self.limits.max_prefill_tokens

    @precondition(lambda self: self.batch)
    @rule()
    def end_step(self):
        self.scheduler.record(self.batch, self.decoder.answer(self.batch.step), self.now)
        self.batch = None

    @precondition(lambda self: self.batch)
    @rule(ran=st.booleans())
    def fail_step(self, ran):
        if ran:
            self.decoder.answer(self.batch.step)
        elif not self.batch.replies:  # such releases may be left to expire
            self.given_up.update(self.batch.step.sequences[:, Field.ID].tolist())
        self.scheduler.rewind(self.batch)
        self.batch = None

    @invariant()
    def each_reply_is_in_one_place_and_right_so_far(self):
        places = [*self.scheduler.waiting, *self.scheduler.running]
        assert sorted(map(id, places)) == sorted(id(reply) for reply in self.wanted if not reply.finish)
        assert len(self.scheduler.running) <= self.limits.max_running
        assert whole(self.decoder.slots, self.decoder.capacity)
        for reply in self.wanted:
            first = reply.request.prompt.context[-1] + 1
            assert reply.tokens == list(range(first, first + len(reply.tokens)))

    def teardown(self):
        """Left alone, every reply finishes and every slot comes free."""
        for _ in range(2000):
            for key in self.given_up - {reply.id for reply in self.scheduler.running}:
                self.decoder.slots.release(key)
            if not self.batch:
                self.begin_step()
            if not self.batch:
                break
            self.end_step()
        assert [len(reply.tokens) for reply in self.wanted] == [
            each.request.sampling.max_tokens for each in self.wanted
        ]
        assert not self.decoder.slots.held


class Slots(RuleBasedStateMachine):
    keys = st.integers(0, 5)

    def __init__(self):
        super().__init__()
        self.slots, self.known, self.now = SlotTable(3, idle_expiry_s=10), {}, 0

    @rule(key=keys, count=st.integers(0, 4))
    def open(self, key, count):
        slot = self.slots.open(key, self.now)
        assert bool(slot) == (key in self.known or len(self.known) < 3)
        if slot:
            slot.tokens += [key] * count
            self.known[key] = count, self.now

    @rule(key=keys, position=st.integers(0, 5))
    def resume(self, key, position):
        slot = self.slots.resume(key, position, self.now)
        assert bool(slot) == (key in self.known and position <= self.known[key][0])
        if slot:
            self.known[key] = position, self.now

    @rule(key=keys)
    def release(self, key):
        self.slots.release(key)
        self.known.pop(key, None)

    @rule(seconds=st.integers(0, 12))
    def wait(self, seconds):
        self.now += seconds
        self.slots.expire(self.now)
        self.known = {key: own for key, own in self.known.items() if self.now - own[1] <= 10}

    @invariant()
    def free_and_held_make_the_capacity(self):
        assert whole(self.slots, 3)
        held = {key: slot.tokens for key, slot in self.slots.held.items()}
        assert held == {key: [key] * count for key, (count, _) in self.known.items()}


TestScheduling, TestSlots = Scheduling.TestCase, Slots.TestCase
TestScheduling.settings = TestSlots.settings = SEEDED
