"""Triton's entry point for the `decoder` backend. It goes to `<backend directory>/decoder/model.py`."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from affect_server.backend.chooser import Chooser
from affect_server.backend.part import Part, PartSettings
from affect_server.backend.stub import read_arguments, settle


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder, parameters = read_arguments(arguments)
        settings = PartSettings(**parameters)
        self._part = Part(folder, settings)
        self._chooser = Chooser(folder, self._part) if self._part.gives_logits else None
        settle(settings.thread_count)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        sequences = inputs["sequences"].copy()
        step = sequences, inputs["tokens"], inputs.get("states")
        outputs: dict[str, Any] = {"next_sequences": sequences}
        if self._chooser:
            outputs["next_tokens"] = self._chooser.choose(sequences, self._part.predict(*step), inputs["sampling"])
        else:
            outputs["next_states"] = self._part.forward(*step)
        outputs["held_slots"] = np.array([len(self._part.slots.held)], np.int64)
        return triton.InferenceResponse(
            [triton.Tensor(name, outputs[name]) for name in request.requested_output_names() if name in outputs]
        )
