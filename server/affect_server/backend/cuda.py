"""Runs a cached decoder graph on an NVIDIA GPU. The cache and the outputs are CuPy arrays, and stay there."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from affect_server.backend.runner import Array, Arrays, Runner
from affect_server.errors import AffectError

PROVIDER = "CUDAExecutionProvider"
FLASH_ATTENTION = 1  # cuDNN's, the default on newer GPUs, builds a plan for every new shape
ON_HOST = "max_length"  # attention reads this input before it launches


class _Recording(NamedTuple):
    """A CUDA graph, and the arrays whose addresses are in it."""

    binding: Any
    options: Any
    numbers: Any  # all the integer inputs, so that one copy brings them
    feeds: Arrays
    outputs: Arrays


def find_gpu(index: int) -> Any:
    """CuPy, set to work on this GPU. Raises `AffectError` if ONNX Runtime or CuPy cannot."""
    if PROVIDER not in onnxruntime.get_available_providers():
        raise AffectError("this onnxruntime has no CUDA; install affectserve's `gpu` extra in place of `cpu`")
    onnxruntime.preload_dlls()  # those that pip installed
    try:
        import cupy

        cupy._core.set_reduction_accelerators([])  # they compile for seconds at each new size, in mid-service
        cupy.cuda.Device(index).use()
        (cupy.zeros(1) + 1).get()  # which needs the compiler too
    except Exception as error:  # CuPy's have no common base
        raise AffectError(f"GPU {index} does not work: {error}") from error
    return cupy


class CudaRunner(Runner):
    on_gpu = True

    def __init__(self, path: Path, index: int) -> None:
        self.xp, self._index = find_gpu(index), index
        # CuPy and ONNX Runtime share a stream, so their work is in order. The default one cannot be recorded.
        if not self.xp.cuda.get_current_stream().ptr:
            self.xp.cuda.Stream(non_blocking=True).use()
        self._stream = self.xp.cuda.get_current_stream()
        super().__init__(path, 1)
        self._options = _run_options(-1)
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._ids = itertools.count(1)

    def allocate(self, shape: tuple[int, ...], kind: np.dtype[Any]) -> None:
        self._recordings.clear()
        super().allocate(shape, kind)

    def replay(self, feeds: Arrays, slots: range, outputs: Arrays) -> None:
        """A step is some 400 small kernels, which take longer to launch one by one than to run."""
        numbers = {name: array for name, array in feeds.items() if name not in ("states", ON_HOST)}
        if (shape := feeds["pad_index"].shape) not in self._recordings:
            self._recordings[shape] = self._prepare(feeds, numbers, slots, outputs)
        recording = self._recordings[shape]
        recording.numbers.set(np.concatenate([array.ravel() for array in numbers.values()]))
        if "states" in feeds:
            recording.feeds["states"][...] = feeds["states"]
        self.session.run_with_iobinding(recording.binding, recording.options)
        for name, array in outputs.items():
            array[...] = recording.outputs[name][: len(array)]

    def to_host(self, array: Array) -> Array:
        return self.xp.asnumpy(array)

    def finish(self) -> None:
        self._stream.synchronize()

    def _prepare(self, feeds: Arrays, numbers: Arrays, slots: range, outputs: Arrays) -> _Recording:
        """ONNX Runtime records a graph at its first run, for which it repeats the step. That writes the same keys."""
        ends = np.cumsum([array.size for array in numbers.values()]).tolist()
        joined = self.xp.empty(ends[-1], np.int32)
        own = {name: self.xp.empty_like(array) if name == "states" else array for name, array in feeds.items()}
        for (name, array), end in zip(numbers.items(), ends, strict=True):
            own[name] = joined[end - array.size : end].reshape(array.shape)
        rows = feeds["pad_index"].size
        results = {name: self.xp.empty((rows, array.shape[1]), array.dtype) for name, array in outputs.items()}
        binding = self.session.io_binding()
        self._bind_cache(binding, slots)
        self._bind(binding, own, results)
        return _Recording(binding, _run_options(next(self._ids)), joined, own, results)

    def _open(self, path: Path, thread_count: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        cuda = {"device_id": self._index, "user_compute_stream": str(self._stream.ptr), "enable_cuda_graph": 1}
        cuda["sdpa_kernel"] = FLASH_ATTENTION
        return onnxruntime.InferenceSession(path, options, providers=[(PROVIDER, cuda)], enable_fallback=False)

    def _zeros(self, shape: tuple[int, ...], kind: np.dtype[Any]) -> Array:
        self.xp.get_default_memory_pool().free_all_blocks()
        return self.xp.zeros(shape, kind)

    def _place(self, array: Array) -> tuple[Any, ...]:
        if isinstance(array, np.ndarray):
            return super()._place(array)
        return "cuda", self._index, array.dtype.type, array.shape, array.data.ptr


def _run_options(graph_id: int) -> Any:
    """-1 is a run that is not recorded."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
