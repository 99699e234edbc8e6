"""One part of a decoder: checks a step against its cache, runs its graph and, if it is the last part, samples."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.graph import CachedGraph, Chunk
from affect_server.backend.sampling import sample
from affect_server.backend.slots import Slot, SlotTable
from affect_server.repository import Manifest
from affect_server.step import Field, Status

TOKEN = 0  # the column of a token row that holds its id


@dataclass(frozen=True)
class PartSettings:
    """The `parameters` of a model's config.pbtxt."""

    cache_bytes: int = 2**31
    idle_expiry_s: int = 60
    thread_count: int = 0  # 0 is one for each physical core


class Part:
    def __init__(self, folder: Path, settings: PartSettings) -> None:
        self._manifest = Manifest.load(folder)
        self._graph = CachedGraph(folder, self._manifest, settings.thread_count)
        self._settings = settings
        self._slot_length = 0
        self.slots = SlotTable(0, settings.idle_expiry_s)
        self.gives_logits = self._graph.gives_logits

    def forward(
        self, sequences: NDArray[np.int64], tokens: NDArray[np.int32], states: NDArray[np.float32] | None
    ) -> NDArray[np.float32]:
        """A row of output for each token, or of logits for each sequence. Sets `STATUS` in `sequences`."""
        conditions, chunks, owners = self._plan(sequences, tokens)
        output = np.zeros((len(sequences if self.gives_logits else tokens), self._graph.output_size), np.float32)
        # A condition that runs apart borrows the slot that its dialogue then overwrites.
        for batch in (conditions, chunks):
            for chunk, rows in self._graph.run(batch, tokens, states):
                start = owners[chunk.slot] if self.gives_logits else chunk.start
                output[start : start + len(rows)] = rows
        return output

    def sample(self, sequences: NDArray[np.int64], logits: NDArray[np.float32], sampling: NDArray[np.float32]) -> None:
        """Set `NEXT_TOKEN` in `sequences`."""
        for at, (fields, knobs) in enumerate(zip(sequences.tolist(), sampling.tolist(), strict=True)):
            if fields[Field.TOKEN_COUNT] and fields[Field.STATUS] == Status.OK:
                reply = self.slots.held[fields[Field.ID]].reply
                sequences[at, Field.NEXT_TOKEN] = sample(logits[at], knobs, reply, self._manifest.end_tokens)

    def _plan(
        self, sequences: NDArray[np.int64], tokens: NDArray[np.int32]
    ) -> tuple[list[Chunk], list[Chunk], dict[int, int]]:
        """Conditions to run apart, the other chunks, and the row of `sequences` that each slot serves."""
        now, mode, table = time.monotonic(), self._manifest.condition, sequences.tolist()
        self._fit_cache(max(f[Field.MAX_DIALOGUE] + (mode == "prefix") * f[Field.MAX_CONDITION] for f in table))
        self.slots.expire(now)
        for fields in table:  # first, so that the step's new sequences can have these slots
            if not fields[Field.TOKEN_COUNT] or fields[Field.STATUS] != Status.OK:
                self.slots.release(fields[Field.ID])
        conditions, chunks, owners, end = [], [], {}, 0
        for at, fields in enumerate(table):
            position, count, condition_count = (
                fields[Field.POSITION],
                fields[Field.TOKEN_COUNT],
                fields[Field.CONDITION_COUNT],
            )
            brought = condition_count if count and not position else 0
            start, end = end + brought, end + brought + count
            prefix = condition_count if mode == "prefix" else 0
            if (
                min(position, count, condition_count) < 0
                or end > len(tokens)
                or max(prefix + position + count, brought) > self._slot_length
            ):
                raise ValueError(f"sequence {at} of the step does not fit its tokens or its stated limits")
            if not count or fields[Field.STATUS] != Status.OK:
                continue
            slot: Slot | None = (
                self.slots.resume(fields[Field.ID], position, now)
                if position
                else self.slots.open(fields[Field.ID], now)
            )
            if slot is None:
                sequences[at, Field.STATUS] = Status.MISS if position else Status.FULL
                continue
            slot.length += count
            owners[slot.index] = at
            if position:
                slot.reply += tokens[start:end, TOKEN].tolist()
                chunks.append(Chunk(slot.index, prefix + position, start, count))
            else:
                chunks.append(Chunk(slot.index, 0, start - prefix, prefix + count))
                if brought and mode == "apart":
                    conditions.append(Chunk(slot.index, 0, start - brought, brought))
        return conditions, chunks, owners

    def _fit_cache(self, slot_length: int) -> None:
        """Allocate on first use, and again if an orchestrator with higher limits comes; replies then prefill anew."""
        if slot_length > self._slot_length:
            slot_bytes = slot_length * self._graph.token_bytes
            if slot_bytes > self._settings.cache_bytes:
                raise ValueError(
                    f"one reply needs {slot_bytes} bytes of cache; raise cache_bytes in {self._manifest.model}'s config"
                )
            capacity = self._settings.cache_bytes // slot_bytes
            self._graph.allocate(capacity, slot_length)
            self._slot_length = slot_length
            self.slots = SlotTable(capacity, self._settings.idle_expiry_s)
