"""The systems that the benchmark compares with. They run plain GPT-2, in this process."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from affect_server.errors import AffectError


class OpenVino:
    """OpenVINO GenAI with int8 weights and continuous batching."""

    def __init__(self, folder: Path, properties: dict[str, Any]) -> None:
        if not (folder / "openvino_model.xml").exists():
            raise AffectError(f"{folder} holds no OpenVINO model; `make bench` converts one")
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = 2  # GB
        scheduler.max_num_batched_tokens = 2048
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def generate(
        self, prompts: Sequence[Sequence[int]], output_tokens: int, temperature: float, top_p: float
    ) -> list[int]:
        """Write all replies at once, and return their lengths."""
        config = openvino_genai.GenerationConfig()
        config.max_new_tokens, config.ignore_eos = output_tokens, True
        if temperature:
            config.do_sample, config.temperature, config.top_p = True, temperature, top_p
        inputs = [openvino.Tensor(np.array([tokens], np.int64)) for tokens in prompts]
        return [len(result.m_generation_ids[0]) for result in self._pipeline.generate(inputs, [config] * len(inputs))]


def openvino_shape(folder: Path) -> tuple[int, int]:
    """The converted model's number of blocks and width."""
    config = json.loads((folder / "config.json").read_text())
    return config["n_layer"], config["n_embd"]


# The peer's time is that of its fastest setting, for each workload.
OPENVINO_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "int8 activations": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128},
}
