"""Triton's entry point for the `decoder` backend. It goes to `<backend directory>/decoder/model.py`."""

import gc
import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from affect_server.backend.part import Part, PartSettings


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"]).get("parameters", {})
        settings = PartSettings(**{name: int(value["string_value"]) for name, value in parameters.items()})
        self._part = Part(Path(arguments["model_repository"]) / arguments["model_version"], settings)
        gc.freeze()  # the stub may collect after a call; spare it the objects that live for good

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        sequences = inputs["sequences"].copy()
        output = self._part.forward(sequences, inputs["tokens"], inputs.get("states"))
        outputs = {"next_sequences": sequences, "held_slots": np.array([len(self._part.slots.held)], np.int64)}
        if self._part.gives_logits:
            self._part.sample(sequences, output, inputs["sampling"])
        else:
            outputs["next_states"] = output
        return triton.InferenceResponse(
            [triton.Tensor(name, outputs[name]) for name in request.requested_output_names()]
        )
