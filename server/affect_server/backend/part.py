"""One part of a decoder: checks a step against its cache and runs its graph."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.graph import SPARE, CachedGraph, Chunk
from affect_server.backend.runner import Array, Arrays
from affect_server.backend.slots import SlotTable
from affect_server.prompt import Column, Role
from affect_server.repository import Manifest
from affect_server.step import UNIT, Field, Status

MAX_EMOTIONS = 256


@dataclass(frozen=True)
class PartSettings:
    """The `parameters` of a model's config.pbtxt, and the GPU of its instance."""

    cache_bytes: int = 2**30
    idle_expiry_s: int = 60
    thread_count: int = 0  # 0 is one for each physical core
    gpu: int | None = None


class Part:
    def __init__(self, folder: Path, settings: PartSettings) -> None:
        self.manifest = Manifest.load(folder)
        self._graph = CachedGraph(folder, self.manifest, settings.thread_count, settings.gpu)
        self.runner = self._graph.runner
        self._settings = settings
        self._slot_length = 0
        self._emotions: dict[bytes, Array] = {}  # the states of conditions that have no content
        self.slots = SlotTable(0, settings.idle_expiry_s)
        self.gives_logits = self._graph.gives_logits

    def forward(self, sequences: NDArray[np.int64], tokens: NDArray[np.int32], states: Array | None) -> Array:
        """A state for each token, from a part that is not the last. Sets `STATUS` in `sequences`."""
        conditions, chunks, owners = self._plan(sequences, tokens)
        output = self.runner.xp.zeros((len(tokens), self._graph.output_sizes["output"]), np.float32)
        # A condition that runs apart borrows the slot that its dialogue then overwrites.
        self._encode_conditions(conditions, tokens, output)
        self._run_into(output, chunks, tokens, states)
        if states is not None and self.manifest.condition == "prefix":  # the ECC-layer, which adds to LM_A's states
            extras = sequences[:, Field.EXTRA_CONTROL].tolist()
            for chunk in chunks:
                if extra := extras[owners[chunk.slot]] / UNIT:
                    plain = states[chunk.rows, : output.shape[1]]
                    output[chunk.rows] = plain + (1 + extra) * (output[chunk.rows] - plain)
        if not np.isfinite(output.sum()):  # the next part would round it to integers, and hide it
            self._emotions.clear()
            raise ValueError(f"{self.manifest.model}'s output is not finite")
        return output

    def predict(
        self, sequences: NDArray[np.int64], tokens: NDArray[np.int32], states: Array | None
    ) -> tuple[Arrays, dict[int, range]]:
        """From the last part: its outputs, and by row of `sequences` those for the last sure token and the drafts.

        A scoring prefill's outputs begin where its reply does.
        """
        _, chunks, owners = self._plan(sequences, tokens)
        for at, chunk in enumerate(chunks):
            if not chunk.past and (fields := sequences[owners[chunk.slot]])[Field.SCORING]:
                chunks[at] = chunk._replace(wanted=chunk.length + 1 - int(fields[Field.REPLY_START]))
        outputs, rows = self._graph.run(chunks, tokens, states)
        return outputs, {owners[chunk.slot]: own for chunk, own in rows.items()}

    def _encode_conditions(self, conditions: list[Chunk], tokens: NDArray[np.int32], output: Array) -> None:
        keys = {chunk: tokens[chunk.rows].tobytes() for chunk in conditions}
        self._run_into(output, [chunk for chunk in conditions if keys[chunk] not in self._emotions], tokens, None)
        for chunk, key in keys.items():
            if key in self._emotions:
                output[chunk.rows] = self._emotions[key]
            elif (tokens[chunk.rows, Column.ROLE] == Role.SENTENCE).all() and len(self._emotions) < MAX_EMOTIONS:
                self._emotions[key] = output[chunk.rows].copy()

    def _run_into(self, output: Array, chunks: list[Chunk], tokens: NDArray[np.int32], states: Array | None) -> None:
        if chunks:
            outputs, rows = self._graph.run(chunks, tokens, states)
            output[[at for chunk in rows for at in range(chunk.start, chunk.start + chunk.length)]] = outputs["output"]

    def _plan(
        self, sequences: NDArray[np.int64], tokens: NDArray[np.int32]
    ) -> tuple[list[Chunk], list[Chunk], dict[int, int]]:
        """Conditions to run apart, the other chunks, and the row of `sequences` that each slot serves."""
        now, mode, table = time.monotonic(), self.manifest.condition, sequences.tolist()
        limits = [max(fields[column] for fields in table) for column in (Field.MAX_DIALOGUE, Field.MAX_CONDITION)]
        self._fit_cache(sum(limits) if mode == "prefix" else max(limits))
        self.slots.expire(now)
        for fields in table:  # first, so that the step's new sequences can have these slots
            if not fields[Field.TOKEN_COUNT] or fields[Field.STATUS] != Status.OK:
                self.slots.release(fields[Field.ID])
        conditions, chunks, owners, end = [], [], {}, 0
        for at, fields in enumerate(table):
            key, position, count, draft_count, condition_count = fields[: Field.REPLY_START]
            brought = condition_count if count and not position else 0
            start, end = end + brought, end + brought + count
            prefix = condition_count if mode == "prefix" else 0
            if not count or fields[Field.STATUS] != Status.OK:
                continue
            fits = end <= len(tokens) and max(prefix + position + count, brought) <= self._slot_length
            if not fits or min(position, condition_count) < 0 or not 0 <= draft_count < min(count, SPARE):
                raise ValueError(f"sequence {at} of the step does not fit its tokens or its stated limits")
            slot = self.slots.resume(key, position, now) if position else self.slots.open(key, now)
            if slot is None:
                sequences[at, Field.STATUS] = Status.MISS if position else Status.FULL
                continue
            slot.tokens += tokens[start:end, Column.TOKEN].tolist()
            owners[slot.index] = at
            past, first = (prefix + position, start) if position else (0, start - prefix)
            chunks.append(
                Chunk(slot.index, past, first, end - first, 1 + draft_count if self.gives_logits else end - first)
            )
            if brought and mode == "apart":
                conditions.append(Chunk(slot.index, 0, start - brought, brought, brought))
        return conditions, chunks, owners

    def _fit_cache(self, slot_length: int) -> None:
        """Allocate on first use, and again if an orchestrator with higher limits comes; replies then prefill anew."""
        if slot_length > self._slot_length:
            slot_bytes = (slot_length + SPARE) * self._graph.token_bytes
            if slot_bytes > self._settings.cache_bytes:
                raise ValueError(
                    f"one reply needs {slot_bytes} bytes of cache; raise cache_bytes in {self.manifest.model}'s config"
                )
            capacity = self._settings.cache_bytes // slot_bytes
            self._graph.allocate(capacity, slot_length + SPARE)
            self._slot_length = slot_length
            self.slots = SlotTable(capacity, self._settings.idle_expiry_s)
