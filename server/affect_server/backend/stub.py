"""What both of our backends do when Triton starts them in a stub process."""

import gc
import json
import os
from pathlib import Path


def read_arguments(arguments: dict[str, str]) -> tuple[Path, dict[str, int]]:
    """The version folder, and the `parameters` of the model's config.pbtxt."""
    parameters = json.loads(arguments["model_config"]).get("parameters", {})
    folder = Path(arguments["model_repository"]) / arguments["model_version"]
    return folder, {name: int(value["string_value"]) for name, value in parameters.items()}


def settle(thread_count: int) -> None:
    """Call this once an ONNX Runtime session is open."""
    if not thread_count:
        # ONNX Runtime has pinned a worker to each core but the first. Keep this thread from waking on one of them.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    gc.freeze()  # the stub may collect after a call; spare it the objects that live for good
