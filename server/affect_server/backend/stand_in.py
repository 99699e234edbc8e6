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
        thread_count = parameters.get("intra_op_thread_count", 0)
        # TorchScript is a program. It runs only where the operator's config asks for it.
        backend, kind = json.loads(arguments["model_config"])["backend"], StatelessManifest.load(folder).format
        if BACKENDS.get(kind) != backend:
            raise ValueError(f"the {backend} backend cannot load a version in {kind}")
        self._model = StatelessModel(folder, thread_count)
        if self._model.manifest.format == "onnx":
            settle(thread_count)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Triton's dynamic batcher brings requests whose rows have one shape."""
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        outputs = np.split(
            self._model.run(np.concatenate(inputs)), np.cumsum([len(rows) for rows in inputs[:-1]], dtype=int)
        )
        return [triton.InferenceResponse([triton.Tensor("output", output)]) for output in outputs]
