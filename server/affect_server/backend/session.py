"""Opens an ONNX Runtime session with the options that every graph here needs."""

import os
from pathlib import Path

import onnxruntime


def cpu_has(feature: str) -> bool:
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and feature in cpu.read_text()


def open_session(path: Path, thread_count: int) -> onnxruntime.InferenceSession:
    # The tiled attention kernel is slower at these lengths, and on many cores its rounding would depend on the batch.
    os.environ["ORT_GQA_DISABLE_FLASH_ATTENTION"] = "1"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Each part has its own process; threads that spin on after a run would steal the next part's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, x86 saturates when it multiplies u8 by s8. This option avoids that, but halves the speed with VNNI.
    if not cpu_has("vnni"):
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.enable_mem_pattern = False  # plans are kept for each shape, and ours rarely repeat
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
