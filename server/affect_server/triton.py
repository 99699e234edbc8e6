"""The one seam to Triton."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format, text_format
from numpy.typing import NDArray
from tritonclient.grpc import InferInput, model_config_pb2
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from affect_server.errors import BackendError
from affect_server.repository import ENSEMBLE, Repository
from affect_server.step import Result, Step, read_results

ADMIN_KEY = "admin-key"
LOAD_TIMEOUT_S = 300
STEP_TIMEOUT_S = 60
logger = logging.getLogger(__name__)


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
        self._adding: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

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

    async def add_version(self, config_path: Path, version: int) -> None:
        """Load this version beside those that are loaded. Each has a process, so the rest stay on disk."""
        model = config_path.parent.name
        with self.translating(f"load {model} version {version}"):
            async with self._adding[model]:
                index = await self.client.get_model_repository_index(self._admin, client_timeout=STEP_TIMEOUT_S)
                loaded = {int(each.version) for each in index.models if each.name == model and each.state == "READY"}
                if version not in loaded:
                    config = _parse(config_path.read_text(encoding="utf-8-sig"), config_path)
                    config.version_policy.specific.versions[:] = sorted({*loaded, version})
                    await self.client.load_model(model, self._admin, _as_json(config), None, LOAD_TIMEOUT_S)

    async def infer(self, model: str, version: int, arrays: Mapping[str, NDArray[Any]]) -> Any:
        inputs = [
            InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        with self.translating(f"run {model}"):
            return await self.client.infer(model, inputs, str(version), client_timeout=STEP_TIMEOUT_S)

    @contextlib.contextmanager
    def translating(self, action: str) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            raise BackendError(f"Triton at {self.address} could not {action}: {error.message()}") from error


class PinnedModel:
    def __init__(self, repository: Repository, triton: Triton, name: str, version: int) -> None:
        self.name, self.version = name, version
        self._config = repository.config(name)
        self._triton = triton

    async def load(self) -> None:
        await self._triton.add_version(self._config, self.version)


class PinnedStateless(PinnedModel):
    async def run(self, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        """An output for each row. A failed call is tried once more, since a restarted Triton has no model loaded."""
        try:
            result = await self._triton.infer(self.name, self.version, {"tokens": tokens})
        except BackendError as error:
            logger.warning("%s", error)
            await self.load()
            result = await self._triton.infer(self.name, self.version, {"tokens": tokens})
        output: NDArray[np.float32] = result.as_numpy("output")
        return output


class PinnedDecoder(PinnedModel):
    async def infer(self, step: Step) -> list[Result]:
        result = await self._triton.infer(self.name, self.version, vars(step))
        return read_results(*map(result.as_numpy, ("next_sequences", "next_tokens", "log_probabilities")))


class PinnedEnsemble(PinnedDecoder):
    """A copy of the ensemble that names its parts' versions, so that loading newer ones cannot change a reply."""

    def __init__(self, repository: Repository, triton: Triton, versions: dict[str, int]) -> None:
        super().__init__(repository, triton, "_".join([ENSEMBLE, *map(str, versions.values())]), 1)
        self._versions = versions

    async def load(self) -> None:
        await asyncio.gather(*(self._triton.ensure_loaded(part, version) for part, version in self._versions.items()))
        template = (resources.files("affect_models") / ENSEMBLE / "config.pbtxt").read_text()
        config = _parse(template, ENSEMBLE)
        config.name = self.name
        for step in config.ensemble_scheduling.step:
            step.model_version = self._versions[step.model_name]
        await self._triton.ensure_loaded(self.name, 1, _as_json(config))


def _parse(text: str, source: Path | str) -> Any:
    try:
        return text_format.Parse(text, model_config_pb2.ModelConfig())
    except text_format.ParseError as error:
        raise BackendError(f"{source} is not a Triton config: {error}") from error


def _as_json(config: Any) -> str:
    return json_format.MessageToJson(config, preserving_proto_field_name=True)
