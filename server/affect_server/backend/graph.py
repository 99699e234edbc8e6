"""Runs one cached decoder graph, with its KV cache bound in place.

A graph takes packed `tokens` (and `states`, unless it embeds the tokens itself). Around attention it pads them to
[slots, longest] with `pad_index`, and packs them again with `pack_index`. The last part of a decoder also takes
`last_index`, the rows whose logits are wanted.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.cuda import CudaRunner
from affect_server.backend.runner import Array, Arrays, Runner
from affect_server.errors import AffectError
from affect_server.repository import Manifest
from affect_server.step import MAX_DRAFTS

CACHE_TYPES = {"int8": "int8", "fp16": "float16", "fp32": "float32"}
SPARE = 1 + MAX_DRAFTS  # attention wants room in a slot for a chunk's padding too
MAX_PADDING = 2  # a run is split in two rather than padded to more than this many times its tokens
FREE_PADDING = 192  # rows of padding that cost less than reading the weights a second time


class Chunk(NamedTuple):
    """Rows `start` to `start + length` of the step, to be appended to a slot that holds `past` tokens."""

    slot: int
    past: int
    start: int
    length: int
    wanted: int  # outputs are for this many last rows

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.length)


class CachedGraph:
    def __init__(self, folder: Path, manifest: Manifest, thread_count: int, gpu: int | None) -> None:
        if gpu is not None and manifest.precision != "fp16":
            raise AffectError(f"a GPU needs a version exported with --precision fp16; this is {manifest.precision}")
        path = folder / "model.onnx"
        self.runner = Runner(path, thread_count) if gpu is None else CudaRunner(path, gpu)
        session = self.runner.session
        self._inputs = [value.name for value in session.get_inputs() if not value.name.startswith("past_")]
        self._manifest, self._kind = manifest, np.dtype(CACHE_TYPES[manifest.precision])
        self.output_sizes: dict[str, int] = {
            value.name: value.shape[-1] for value in session.get_outputs() if not value.name.startswith("present_")
        }
        self.gives_logits = "last_index" in self._inputs
        self.token_bytes = 2 * manifest.block_count * manifest.head_count * manifest.head_size * self._kind.itemsize

    def allocate(self, slot_count: int, slot_length: int) -> None:
        """Replace the cache."""
        own = self._manifest
        self.runner.allocate((2 * own.block_count, slot_count, own.head_count, slot_length, own.head_size), self._kind)

    def run(
        self, chunks: Sequence[Chunk], tokens: NDArray[np.int32], states: Array | None
    ) -> tuple[Arrays, dict[Chunk, range]]:
        """The outputs, and each chunk's rows in them. Like prefills, as of one prompt's samples, run once."""
        twins: dict[Chunk, Chunk] = {}
        firsts: dict[tuple[bytes, int], Chunk] = {}
        for chunk in chunks:
            first = chunk if chunk.past else firsts.setdefault((tokens[chunk.rows].tobytes(), chunk.wanted), chunk)
            if first is not chunk and (states is None or np.array_equal(states[first.rows], states[chunk.rows])):
                twins[chunk] = first
        total, cache = sum(chunk.wanted for chunk in chunks), self.runner.cache
        outputs = {name: self.runner.xp.empty((total, size), np.float32) for name, size in self.output_sizes.items()}
        rows, end = {}, 0
        for group in _groups([chunk for chunk in chunks if chunk not in twins], cache.shape[3]) if chunks else ():
            start = end
            for chunk in group:
                rows[chunk] = range(end, end := end + chunk.wanted)
            self._run_group(group, tokens, states, {name: array[start:end] for name, array in outputs.items()})
        for twin, first in twins.items():
            cache[:, twin.slot, :, : twin.length] = cache[:, first.slot, :, : twin.length]
            rows[twin] = range(end, end := end + twin.wanted)
            for array in outputs.values():
                array[rows[twin].start : end] = array[rows[first].start : rows[first].stop]
        return outputs, rows

    def _run_group(self, group: list[Chunk], tokens: NDArray[np.int32], states: Array | None, outputs: Arrays) -> None:
        runner, (_, capacity, _, slot_length, _) = self.runner, self.runner.cache.shape
        slots, longest = range(group[0].slot, group[-1].slot + 1), max(chunk.length for chunk in group)
        run = runner.run
        if replayed := runner.on_gpu and longest <= SPARE and all(chunk.past for chunk in group):
            assert isinstance(runner, CudaRunner)
            run = runner.replay  # which wants few shapes; the rows that fill one up cost a GPU next to nothing
            slots, longest = range(min(1 << group[-1].slot.bit_length(), capacity)), 1 if longest == 1 else SPARE
        counts, last_positions = [0] * len(slots), [0] * len(slots)  # a slot with no chunk stays idle
        rows: list[int] = []
        places: list[int] = []
        lasts: list[int] = []
        for slot, past, start, count, wanted in group:
            at = slot - slots.start
            counts[at], last_positions[at] = count, past + count - 1
            rows += range(start, start + count)
            places += range(at * longest, at * longest + count)
            lasts += range(len(rows) - wanted, len(rows))
        pad_index = np.zeros(len(slots) * longest, np.int32)
        pad_index[places] = range(len(places))
        for index in (rows, places, lasts) if replayed else ():
            index += index[-1:] * (len(pad_index) - len(index))
        feeds = {
            "tokens": tokens[rows],
            "pad_index": pad_index.reshape(len(slots), longest),
            "pack_index": np.array(places, np.int32),
            "last_index": np.array(lasts, np.int32),
            "query_counts": np.array(counts, np.int32),
            "last_positions": np.array(last_positions, np.int32),
            "max_length": np.array([slot_length], np.int32),
        } | ({} if states is None else {"states": states.take(runner.xp.asarray(rows), 0)})
        run({name: feeds[name] for name in self._inputs}, slots, outputs)


def _groups(chunks: Sequence[Chunk], slot_length: int) -> Iterator[list[Chunk]]:
    """Chunks to run together, in slot order: all of them if that pads little, else decode and prefill apart."""
    ordered = sorted(chunks)
    if _pads_little(ordered) and max(c.past for c in ordered) + max(c.length for c in ordered) <= slot_length:
        yield ordered
        return
    if decoding := [chunk for chunk in ordered if chunk.past]:
        yield decoding
    group: list[Chunk] = []
    for chunk in (chunk for chunk in ordered if not chunk.past):
        if group and not _pads_little([*group, chunk]):
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group


def _pads_little(group: list[Chunk]) -> bool:
    counts = [chunk.length for chunk in group]
    return (group[-1].slot - group[0].slot + 1) * max(counts) <= MAX_PADDING * sum(counts) + FREE_PADDING
