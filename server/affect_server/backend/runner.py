"""Runs a cached decoder graph on the CPU, on arrays that it binds in place. `cuda` does the same on a GPU."""

import mmap
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.session import open_session

MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # named in `mmap` from Python 3.13

Array = NDArray[Any]  # or CuPy's, which numpy's functions take too
Arrays = dict[str, Array]


class Runner:
    xp: Any = np  # the library whose arrays are on this device
    on_gpu = False

    def __init__(self, path: Path, thread_count: int) -> None:
        self.session = self._open(path, thread_count)
        self.cache: Array = np.empty(0)  # [keys and values of each block, slots, heads, slot length, head size]
        self._binding = self.session.io_binding()
        self._options: Any = None
        self._bound = range(0)

    def allocate(self, shape: tuple[int, ...], kind: np.dtype[Any]) -> None:
        """Replace the cache."""
        self.cache, self._bound = np.empty(0), range(0)
        self.cache = self._zeros(shape, kind)

    def run(self, feeds: Arrays, slots: range, outputs: Arrays) -> None:
        """Fill `outputs`, and append to these slots of the cache."""
        if slots != self._bound:
            self._bind_cache(self._binding, slots)
            self._bound = slots
        self._bind(self._binding, feeds, outputs)
        self.session.run_with_iobinding(self._binding, self._options)

    def to_host(self, array: Array) -> Array:
        return array

    def finish(self) -> None:
        """Wait for the device. This raises if it is broken, so that a heartbeat shows it."""

    def _open(self, path: Path, thread_count: int) -> Any:
        return open_session(path, thread_count)

    def _zeros(self, shape: tuple[int, ...], kind: np.dtype[Any]) -> Array:
        """A plain mapping, so that a page takes memory only once a token reaches it."""
        memory = mmap.mmap(-1, int(np.prod(shape)) * kind.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
        return np.frombuffer(memory, kind).reshape(shape)

    def _place(self, array: Array) -> tuple[Any, ...]:
        return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data

    def _bind(self, binding: Any, inputs: Arrays, outputs: Arrays) -> None:
        for name, array in inputs.items():
            binding.bind_input(name, *self._place(array))
        for name, array in outputs.items():
            binding.bind_output(name, *self._place(array))

    def _bind_cache(self, binding: Any, slots: range) -> None:
        for at, own in enumerate(self.cache[:, slots.start : slots.stop]):
            self._bind(binding, {f"past_{at}": own}, {f"present_{at}": own})
