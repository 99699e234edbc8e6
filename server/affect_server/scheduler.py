"""Decides which replies share the next step, and keeps their accounts. It knows nothing of gRPC or Triton."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from affect_server.flags import flag
from affect_server.prompt import Column, Row
from affect_server.reply import Reply
from affect_server.step import MAX_DRAFTS, UNIT, Field, Knob, Result, Status, Step

FULL_RETRY_S = 0.05
# A step with a prefill reads the weights twice. So a backlog waits until one in so many places is free.
COHORTS = 3
SUSPECT = 2  # a reply that was in so many failed steps in a row may be their cause, and runs alone


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_prompt_tokens: int = flag("most tokens of context; older turns are dropped", 256, low=3)
    max_output_tokens: int = flag("most tokens in a reply, and in the requested content", 64, low=1)
    max_running: int = flag("most replies written at once in each Triton", 32, low=1)
    max_waiting: int = flag("most replies queued beyond those; more are refused", 256, low=0)
    max_prefill_tokens: int = flag(
        "prompt tokens that start in one step, which bounds the pause in running streams", 1280, low=1
    )
    draft_tokens: int = flag(
        "most guessed tokens that a step checks, shared among its replies but at least 1 each; 0 is none", 96, low=0
    )


@dataclass(frozen=True)
class Batch:
    replies: list[Reply]  # in the order of the step's first sequences; the rest are releases
    step: Step


class Scheduler:
    def __init__(self, limits: Limits, max_condition_tokens: int) -> None:
        self.waiting: deque[Reply] = deque()
        self.running: list[Reply] = []
        self._limits = limits
        self._sizes = limits.max_prompt_tokens + limits.max_output_tokens, max_condition_tokens
        self._to_release: list[int] = []
        # Releases that keep failing start no step, but join the next. Any beyond these are left to expire.
        self._owed: deque[int] = deque(maxlen=2 * limits.max_running)
        self._admit_after = 0.0
        self._failing = False

    def add(self, reply: Reply) -> None:
        self.waiting.append(reply)

    def remove(self, reply: Reply) -> None:
        """Forget a reply, even one that is in a step right now. The next step frees its cache."""
        if reply in self.running:
            self.running.remove(reply)
            self._to_release.append(reply.id)
        elif reply in self.waiting:
            self.waiting.remove(reply)

    def next_batch(self, now: float) -> Batch | None:
        """Every running reply, as many waiting ones as fit, and the releases. None if there is nothing to do yet."""
        room, free = self._limits.max_prefill_tokens, self._limits.max_running - len(self.running)
        admitting = now >= self._admit_after and free >= min(len(self.waiting), self._limits.max_running // COHORTS)
        while admitting and self.waiting and len(self.running) < self._limits.max_running:
            size = self.waiting[0].prefill_size()
            if size > room and room < self._limits.max_prefill_tokens:
                break
            if self.running and max(self.running[0].failure_count, self.waiting[0].failure_count) >= SUSPECT:
                break
            room -= size
            self.waiting[0].started_at = self.waiting[0].started_at or now
            self.running.append(self.waiting.popleft())
        if not self.running and not self._to_release:
            return None

        return Batch(list(self.running), self._step())

    def record(self, batch: Batch, results: list[Result], now: float) -> list[tuple[Reply, str]]:
        """Apply a step's results. Returns the replies that have new text or have finished, each with that text."""
        news, refused, self._failing = [], [], False
        for reply, result in zip(batch.replies, results, strict=False):
            if reply not in self.running:
                continue
            if result.status != Status.OK:
                refused.append(reply)
                if result.status == Status.FULL:
                    self._admit_after = now + FULL_RETRY_S
                continue
            reply.failure_count, reply.first_token_at, reply.last_token_at = 0, reply.first_token_at or now, now
            if (text := reply.advance(result.sampled, result.proposed, result.log_probability)) or reply.finish:
                news.append((reply, text))
                if reply.finish:
                    self.remove(reply)
        self._requeue(refused)
        return news

    def rewind(self, batch: Batch) -> None:
        """After a failed step, when the parts' caches may disagree: its replies prefill again."""
        for reply in batch.replies:
            reply.failure_count += 1
        self._requeue([reply for reply in batch.replies if reply in self.running])
        releases = self._to_release if batch.replies or not self._failing else self._owed
        releases.extend(batch.step.sequences[len(batch.replies) :, Field.ID].tolist())
        self._failing = True

    def _requeue(self, replies: list[Reply]) -> None:
        """Put replies first in line to prefill again. Some of the parts may still hold their slots."""
        for reply in reversed(replies):
            self.remove(reply)
            reply.cached = 0
            self.waiting.appendleft(reply)

    def _step(self) -> Step:
        # A reply that is running again needs no release: its prefill replaces what it held.
        self._to_release = list({*self._to_release, *self._owed} - {reply.id for reply in self.running})
        self._owed.clear()
        sequences = np.zeros((len(self.running) + len(self._to_release), len(Field)), np.int64)
        knobs = np.zeros((len(sequences), len(Knob)))
        tokens: list[Row] = []
        budget = self._limits.draft_tokens
        max_drafts = min(max(budget // max(len(self.running), 1), 1), MAX_DRAFTS, budget)
        for at, reply in enumerate(self.running):
            (rows, draft_count), sampling = reply.next_rows(max_drafts), reply.request.sampling
            place = (
                reply.id,
                reply.cached,
                len(rows),
                draft_count,
                len(reply.condition),
                len(reply.request.prompt.context),
            )
            extra = round(UNIT * (reply.request.control_strength - 1))
            sequences[at, : Field.MAX_DIALOGUE] = (
                *place,
                reply.min_tokens(),
                sampling.seed,
                max_drafts,
                extra,
                reply.request.scoring,
            )
            knobs[at] = sampling.temperature, sampling.top_p, sampling.top_k, sampling.repetition_penalty
            tokens += rows if reply.cached else reply.condition + rows
        sequences[len(self.running) :, Field.ID] = self._to_release
        sequences[:, Field.MAX_DIALOGUE : Field.STATUS] = self._sizes
        self._to_release = []
        return Step(sequences, np.array(tokens, np.int32).reshape(-1, len(Column)), knobs)
