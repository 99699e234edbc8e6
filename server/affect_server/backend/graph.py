"""Runs one cached decoder graph in ONNX Runtime, with its KV cache bound in place.

A graph takes packed `tokens` (and `states`, unless it embeds the tokens itself) and gives one `output`. Around
attention it pads them to [slots, longest] with `pad_index` and packs them again with `pack_index`.
"""

import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from affect_server.repository import Manifest

MAX_PADDING = 2  # a prefill is split in two rather than padded to more than this many times its tokens


class Chunk(NamedTuple):
    """Rows `start` to `start + count` of the step, to be appended to a slot that holds `past` tokens."""

    slot: int
    past: int
    start: int
    count: int


class CachedGraph:
    def __init__(self, folder: Path, manifest: Manifest, thread_count: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        # Each part has its own process; threads that spin on after a run would steal the next part's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Without VNNI, x86 multiplies u8 by s8 with saturation; this makes it use u8 by u8 there.
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.enable_mem_pattern = False  # plans are kept for each shape, and ours rarely repeat
        self._session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
        self._inputs = {value.name for value in self._session.get_inputs()}
        self._manifest = manifest
        self._cache: NDArray[np.float32] = np.empty(0, np.float32)
        self._binding = self._session.io_binding()
        self._bound = range(0)
        self.output_size: int = self._session.get_outputs()[0].shape[-1]
        self.gives_logits = "last_index" in self._inputs
        self.token_bytes = 2 * manifest.block_count * manifest.head_count * manifest.head_size * 4

    def allocate(self, slot_count: int, slot_length: int) -> None:
        """Replace the cache. It is a plain mapping, so a page takes memory only once a token reaches it."""
        memory = mmap.mmap(-1, slot_count * slot_length * self.token_bytes, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        shape = (
            2 * self._manifest.block_count,
            slot_count,
            self._manifest.head_count,
            slot_length,
            self._manifest.head_size,
        )
        self._cache = np.frombuffer(memory, np.float32).reshape(shape)
        self._bound = range(0)

    def run(
        self, chunks: Sequence[Chunk], tokens: NDArray[np.int32], states: NDArray[np.float32] | None
    ) -> Iterator[tuple[Chunk, NDArray[np.float32]]]:
        """Each chunk with its output: a row for each token, or the last token's logits."""
        for group in _groups(chunks):
            output = self._run_group(group, tokens, states)
            at = 0
            for chunk in group:
                count = 1 if self.gives_logits else chunk.count
                yield chunk, output[at : at + count]
                at += count

    def _run_group(
        self, group: list[Chunk], tokens: NDArray[np.int32], states: NDArray[np.float32] | None
    ) -> NDArray[np.float32]:
        slots = range(group[0].slot, group[-1].slot + 1)
        longest = max(chunk.count for chunk in group)
        counts, last_positions = [0] * len(slots), [0] * len(slots)  # a slot with no chunk stays idle
        rows: list[int] = []
        places: list[int] = []
        ends = []
        for slot, past, start, count in group:
            at = slot - slots.start
            counts[at], last_positions[at] = count, past + count - 1
            rows += range(start, start + count)
            places += range(at * longest, at * longest + count)
            ends.append(len(rows) - 1)
        pad_index = np.zeros(len(slots) * longest, np.int32)
        pad_index[places] = range(len(places))
        feeds = {
            "tokens": tokens[rows],
            "states": None if states is None else states[rows],
            "pad_index": pad_index.reshape(len(slots), longest),
            "pack_index": np.array(places, np.int32),
            "last_index": np.array(ends, np.int32),
            "query_counts": np.array(counts, np.int32),
            "last_positions": np.array(last_positions, np.int32),
            "max_length": np.array([self._cache.shape[3]], np.int32),
        }
        self._bind_cache(slots)
        for name in self._inputs & feeds.keys():
            self._binding.bind_cpu_input(name, feeds[name])
        output = np.empty((len(group) if self.gives_logits else len(rows), self.output_size), np.float32)
        self._binding.bind_output("output", "cpu", 0, np.float32, output.shape, output.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return output

    def _bind_cache(self, slots: range) -> None:
        if slots != self._bound:
            for at, cache in enumerate(self._cache[:, slots.start : slots.stop]):
                place = ("cpu", 0, np.float32, cache.shape, cache.ctypes.data)
                self._binding.bind_input(f"past_{at}", *place)
                self._binding.bind_output(f"present_{at}", *place)
            self._bound = slots


def _groups(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Chunks to run together, in slot order.

    Decoding never shares a run with prefill. It would be padded to the prompt's length, and could take another
    attention kernel, whose rounding would make a reply depend on its neighbours.
    """
    ordered = sorted(chunks)
    if decoding := [chunk for chunk in ordered if chunk.past]:
        yield decoding
    group: list[Chunk] = []
    for chunk in (chunk for chunk in ordered if not chunk.past):
        counts = [other.count for other in (*group, chunk)]
        if group and (chunk.slot - group[0].slot + 1) * max(counts) > MAX_PADDING * sum(counts):
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group
