"""Runs one cached decoder graph, with its KV cache bound in place.

A graph takes packed `tokens` (and `states`, unless it embeds the tokens itself). Around attention it pads them to
[slots, longest] with `pad_index`, and packs them again with `pack_index`. The last part of a decoder also takes
`last_index`, the rows whose logits are wanted.
"""

import mmap
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.session import open_session
from affect_server.repository import Manifest

MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # named in `mmap` from Python 3.13
MAX_PADDING = 2  # a run is split in two rather than padded to more than this many times its tokens
FREE_PADDING = 192  # rows of padding that cost less than reading the weights a second time

Outputs = dict[str, NDArray[np.float32]]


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
    def __init__(self, folder: Path, manifest: Manifest, thread_count: int) -> None:
        self._session = open_session(folder / "model.onnx", thread_count)
        self._inputs = {value.name for value in self._session.get_inputs() if not value.name.startswith("past_")}
        self._manifest = manifest
        self._cache: NDArray[Any] = np.empty(0, np.int8 if manifest.precision == "int8" else np.float32)
        self._binding = self._session.io_binding()
        self._bound = range(0)
        self.output_sizes: dict[str, int] = {
            value.name: value.shape[-1]
            for value in self._session.get_outputs()
            if not value.name.startswith("present_")
        }
        self.gives_logits = "last_index" in self._inputs
        self.token_bytes = 2 * manifest.block_count * manifest.head_count * manifest.head_size * self._cache.itemsize

    def allocate(self, slot_count: int, slot_length: int) -> None:
        """Replace the cache. It is a plain mapping, so a page takes memory only once a token reaches it."""
        memory = mmap.mmap(-1, slot_count * slot_length * self.token_bytes, mmap.MAP_PRIVATE | MAP_NORESERVE)
        shape = (-1, slot_count, self._manifest.head_count, slot_length, self._manifest.head_size)
        self._cache = np.frombuffer(memory, self._cache.dtype).reshape(shape)
        self._bound = range(0)

    def run(
        self, chunks: Sequence[Chunk], tokens: NDArray[np.int32], states: NDArray[np.float32] | None
    ) -> Iterator[tuple[Chunk, Outputs]]:
        """Each chunk with its outputs. Prefills that are alike, as several samples for one prompt are, run once."""
        twins: dict[Chunk, list[Chunk]] = {}
        firsts: dict[tuple[bytes, int], Chunk] = {}
        for chunk in chunks:
            first = chunk if chunk.past else firsts.setdefault((tokens[chunk.rows].tobytes(), chunk.wanted), chunk)
            if first is not chunk and (states is None or np.array_equal(states[first.rows], states[chunk.rows])):
                twins[first].append(chunk)
            else:
                twins[chunk] = []
        for group in _groups(list(twins), self._cache.shape[3]) if chunks else ():
            outputs, at = self._run_group(group, tokens, states), 0
            for chunk in group:
                own = {name: rows[at : at + chunk.wanted] for name, rows in outputs.items()}
                for twin in twins[chunk]:
                    self._cache[:, twin.slot, :, : chunk.length] = self._cache[:, chunk.slot, :, : chunk.length]
                    yield twin, {name: rows.copy() for name, rows in own.items()}
                yield chunk, own
                at += chunk.wanted

    def _run_group(self, group: list[Chunk], tokens: NDArray[np.int32], states: NDArray[np.float32] | None) -> Outputs:
        slots = range(group[0].slot, group[-1].slot + 1)
        longest = max(chunk.length for chunk in group)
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
        feeds = {
            "tokens": tokens[rows],
            "states": None if states is None else states[rows],
            "pad_index": pad_index.reshape(len(slots), longest),
            "pack_index": np.array(places, np.int32),
            "last_index": np.array(lasts, np.int32),
            "query_counts": np.array(counts, np.int32),
            "last_positions": np.array(last_positions, np.int32),
            "max_length": np.array([self._cache.shape[3]], np.int32),
        }
        self._bind_cache(slots)
        for name in self._inputs:
            self._binding.bind_cpu_input(name, feeds[name])
        outputs = {name: np.empty((len(lasts), size), np.float32) for name, size in self.output_sizes.items()}
        for name, array in outputs.items():
            self._binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return outputs

    def _bind_cache(self, slots: range) -> None:
        if slots != self._bound:
            for at, cache in enumerate(self._cache[:, slots.start : slots.stop]):
                place = ("cpu", 0, cache.dtype.type, cache.shape, cache.ctypes.data)
                self._binding.bind_input(f"past_{at}", *place)
                self._binding.bind_output(f"present_{at}", *place)
            self._bound = slots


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
