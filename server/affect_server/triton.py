"""The one seam to Triton."""

import asyncio
import contextlib
from collections.abc import Iterator
from importlib import resources

from google.protobuf import json_format, text_format
from tritonclient.grpc import InferInput, model_config_pb2
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from affect_server.errors import BackendError
from affect_server.repository import ENSEMBLE
from affect_server.step import Result, Step, read_results

ADMIN_KEY = "admin-key"
LOAD_TIMEOUT_S = 300
STEP_TIMEOUT_S = 60


class Triton:
    def __init__(self, address: str, admin_token: str) -> None:
        self.address = address
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 200),
        ]
        self.client = InferenceServerClient(address, channel_args=options)
        self._admin = {f"triton-grpc-protocol-{ADMIN_KEY}": admin_token}

    async def wait_until_live(self, timeout_s: float) -> None:
        for _ in range(int(timeout_s / 0.1)):
            with contextlib.suppress(InferenceServerException):
                if await self.client.is_server_live(client_timeout=1):
                    return
            await asyncio.sleep(0.1)
        raise BackendError(f"Triton at {self.address} did not answer within {timeout_s:g} s")

    async def ensure_loaded(self, model: str, version: int, config: str | None = None) -> None:
        """Load the model from the repository or, given a `config`, from that alone."""
        with self.translating(f"load {model} version {version}"):
            if not await self.client.is_model_ready(model, str(version), client_timeout=STEP_TIMEOUT_S):
                files = {f"file:{version}/placeholder": b" "} if config else None  # stands for the version folder
                await self.client.load_model(model, self._admin, config, files, LOAD_TIMEOUT_S)

    @contextlib.contextmanager
    def translating(self, action: str) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            raise BackendError(f"Triton at {self.address} could not {action}: {error.message()}") from error


class PinnedEnsemble:
    """A copy of the ensemble that names its parts' versions, so that loading newer ones cannot change a reply."""

    def __init__(self, triton: Triton, versions: dict[str, int]) -> None:
        self.name = "_".join([ENSEMBLE, *map(str, versions.values())])
        self._triton = triton
        self._versions = versions

    async def load(self) -> None:
        await asyncio.gather(*(self._triton.ensure_loaded(part, version) for part, version in self._versions.items()))
        template = (resources.files("affect_models") / ENSEMBLE / "config.pbtxt").read_text()
        config = text_format.Parse(template, model_config_pb2.ModelConfig())
        config.name = self.name
        for step in config.ensemble_scheduling.step:
            step.model_version = self._versions[step.model_name]
        await self._triton.ensure_loaded(
            self.name, 1, json_format.MessageToJson(config, preserving_proto_field_name=True)
        )

    async def infer(self, step: Step) -> list[Result]:
        inputs = [
            InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in vars(step).items()
        ]
        with self._triton.translating("run a step"):
            result = await self._triton.client.infer(self.name, inputs, client_timeout=STEP_TIMEOUT_S)
        return read_results(result.as_numpy("next_sequences"), result.as_numpy("next_tokens"))
