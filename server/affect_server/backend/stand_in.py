"""Stands in for Triton's own `onnxruntime` and `pytorch` backends, which the wheel lacks.

It goes to `<backend directory>/<either name>/model.py`.
"""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from affect_server.backend.stateless import StatelessModel
from affect_server.backend.stub import read_arguments, settle
from affect_server.repository import BACKENDS, StatelessManifest


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder, parameters = read_arguments(arguments)
        if "gpu" in parameters:
            raise ValueError("the embedded Triton runs this model on the CPU only; its config must have KIND_CPU")
        thread_count = parameters.get("intra_op_thread_count", 0)
        # TorchScript is a program. It runs only where the operator's config asks for it.
        backend, kind = json.loads(arguments["model_config"])["backend"], StatelessManifest.load(folder).format
        if BACKENDS.get(kind) != backend:
            raise ValueError(f"the {backend} backend cannot load a version in {kind}")
        self._model = StatelessModel(folder, thread_count)
        self._heartbeat: tuple[bytes, list[Any]] = b"", []
        if self._model.manifest.format == "onnx":
            settle(pinned=not thread_count)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Triton's dynamic batcher brings requests whose rows have one shape."""
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        # A heartbeat's input never changes. Reading all the weights for it each second would slow the other models.
        if len(requests) == 1 and json.loads(requests[0].parameters()).get("heartbeat"):
            if self._heartbeat[0] != inputs[0].tobytes():
                self._heartbeat = inputs[0].tobytes(), [self._model.run(inputs[0])]
            outputs = self._heartbeat[1]
        else:
            ends = np.cumsum([len(rows) for rows in inputs[:-1]], dtype=int)
            outputs = np.split(self._model.run(np.concatenate(inputs)), ends)
        return [triton.InferenceResponse([triton.Tensor("output", output)]) for output in outputs]
