"""A fake decoder that keeps real slot accounts."""

import asyncio

from affect_server.backend.slots import SlotTable
from affect_server.errors import BackendError
from affect_server.step import Field, Result, Status


class CountingDecoder:
    """The next token is the last one plus 1. Of its drafts, the first two are right."""

    def __init__(self, capacity=8):
        self.slots = SlotTable(capacity, idle_expiry_s=60)
        self.capacity = capacity
        self.steps = []
        self.fail = lambda step: False

    async def recover(self):
        pass

    async def infer(self, step):
        self.steps.append([(fields[Field.POSITION], fields[Field.TOKEN_COUNT]) for fields in step.sequences.tolist()])
        await asyncio.sleep(0)
        if self.fail(step):
            raise BackendError("down")
        return self.answer(step)

    def answer(self, step):
        end, results = 0, []
        for fields in step.sequences.tolist():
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
        return results
