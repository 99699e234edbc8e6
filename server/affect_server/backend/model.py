"""Triton's entry point for the `decoder` backend. It goes to `<backend directory>/decoder/model.py`."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from affect_server.backend.chooser import Chooser
from affect_server.backend.part import Part, PartSettings
from affect_server.backend.stub import read_arguments, settle

LEAST_SHARED_BYTES = 2**20  # smaller states go through the host sooner than Triton can share them on the GPU


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder, parameters = read_arguments(arguments)
        settings = PartSettings(**parameters)
        self._part = Part(folder, settings)
        self._chooser = Chooser(folder, self._part) if self._part.gives_logits else None
        settle(pinned=not settings.thread_count and settings.gpu is None)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        runner = self._part.runner
        inputs = {
            tensor.name(): tensor.as_numpy() if tensor.is_cpu() else runner.xp.from_dlpack(tensor)
            for tensor in request.inputs()
        }
        sequences = runner.to_host(inputs["sequences"]).copy()
        states = runner.xp.asarray(inputs["states"]) if "states" in inputs else None
        step = sequences, runner.to_host(inputs["tokens"]), states
        outputs: dict[str, Any] = {"next_sequences": sequences}
        if self._chooser:
            sampling = runner.to_host(inputs["sampling"])
            outputs["next_tokens"] = self._chooser.choose(sequences, *self._part.predict(*step), sampling)
        else:
            states = self._part.forward(*step)
            outputs["next_states"] = states if states.nbytes >= LEAST_SHARED_BYTES else runner.to_host(states)
        runner.finish()
        outputs["held_slots"] = np.array([len(self._part.slots.held)], np.int64)
        return triton.InferenceResponse(
            [_tensor(name, outputs[name]) for name in request.requested_output_names() if name in outputs]
        )


def _tensor(name: str, array: Any) -> Any:
    return (triton.Tensor if isinstance(array, np.ndarray) else triton.Tensor.from_dlpack)(name, array)
