"""Where a decoder runs. The instance kind in its config says so, and `export --device` sets that."""

import re
from typing import Literal

from affect_export.layers import Precision
from affect_export.parity import Target
from affect_server.backend.cuda import find_gpu
from affect_server.errors import AffectError
from affect_server.repository import Repository
from affect_server.triton import gpu_of

Device = Literal["cpu", "gpu"]
GPU_CACHE_FACTOR = 8  # times the shipped budget, which makes room for 256 replies in fp16


def target_of(repository: Repository, model: str, device: Device | None, precision: Precision | None) -> Target:
    current = gpu_of(repository.config(model))
    gpu = current if not device else None if device == "cpu" else current or 0
    if gpu != current and (repository.stored(model) or current is not None):
        raise AffectError(
            f"{repository.config(model)} puts {model} on another kind of device; export to another --repository"
        )
    if gpu is None:
        return Target(precision or "int8")
    if precision not in (None, "fp16"):
        raise AffectError(f"a GPU needs --precision fp16; got {precision}")
    find_gpu(gpu)  # now, not after the download
    return Target("fp16", gpu)


def set_device(repository: Repository, model: str, target: Target) -> None:
    if target.gpu != gpu_of(repository.config(model)):
        # Without `gpus`, Triton would start an instance on each, and a reply's steps would miss their cache.
        text = repository.config(model).read_text().replace("KIND_CPU", f"KIND_GPU gpus: [ {target.gpu} ]")
        text = re.sub(r'("cache_bytes".*")(\d+)', lambda match: f"{match[1]}{int(match[2]) * GPU_CACHE_FACTOR}", text)
        text += 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }\n'
        repository.write_config(model, text)
