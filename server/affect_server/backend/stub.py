"""What both of our backends do when Triton starts them in a stub process."""

import gc
import json
import os
from pathlib import Path

THREADS = "AFFECTSERVE_THREADS"  # takes the place of a thread count of 0


def read_arguments(arguments: dict[str, str]) -> tuple[Path, dict[str, int]]:
    """The version folder; and the `parameters` of the model's config.pbtxt, with `gpu` if its instance is on one."""
    parameters = json.loads(arguments["model_config"]).get("parameters", {})
    own = {name: int(value["string_value"]) for name, value in parameters.items() if name.islower()}  # not Triton's
    own |= {name: int(os.environ.get(THREADS, 0)) for name in own if name.endswith("thread_count") and not own[name]}
    if arguments["model_instance_kind"] == "GPU":
        own["gpu"] = int(arguments["model_instance_device_id"])
    return Path(arguments["model_repository"]) / arguments["model_version"], own


def settle(pinned: bool) -> None:
    """Call this once an ONNX Runtime session is open."""
    if pinned:
        # ONNX Runtime has pinned a worker to each core but the first. Keep this thread from waking on one of them.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    gc.freeze()  # the stub may collect after a call; spare it the objects that live for good
