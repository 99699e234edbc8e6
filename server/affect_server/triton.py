"""The one seam to Triton.

A model's config loads all its version folders, and `load` makes Triton agree with them: it starts the new, stops those
that have gone, and leaves the rest running.
"""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import json_format, text_format
from numpy.typing import NDArray
from tritonclient.grpc import InferInput, model_config_pb2
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from affect_server.errors import BackendError, DeadModelError
from affect_server.repository import ENSEMBLE, PARTS
from affect_server.routing import Version, Versions

ADMIN_KEY = "admin-key"
ADMIN_HEADER = f"triton-grpc-protocol-{ADMIN_KEY}"
LOAD_TIMEOUT_S = 300
CALL_TIMEOUT_S = 60
LIVE_TIMEOUT_S = 1.5


class Triton:
    def __init__(self, address: str, admin_token: str, credentials: grpc.ChannelCredentials | None = None) -> None:
        self.address = address
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 200),
        ]
        self._client = InferenceServerClient(address, creds=credentials, channel_args=options)
        self.silent_since: float | None = None  # as of the last `is_live`
        self._calls: set[asyncio.Timeout] = set()
        self._admin = {ADMIN_HEADER: admin_token}
        self._loading: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def is_live(self) -> bool:
        asked_at, live = time.monotonic(), False
        with contextlib.suppress(InferenceServerException):
            live = await self._client.is_server_live(client_timeout=LIVE_TIMEOUT_S)
        self.silent_since = None if live else self.silent_since or asked_at
        return bool(live)

    def abandon_calls(self) -> None:
        """Fail the calls under way. Those to a machine that has gone would wait for their timeouts."""
        while self._calls:
            self._calls.pop().reschedule(0)

    async def require_live(self, action: str) -> None:
        async with self._translating(action):
            await self._client.is_server_live(client_timeout=LIVE_TIMEOUT_S)

    async def index(self) -> dict[Version, str]:
        """The state of each version that Triton has been asked to load: READY, LOADING, UNLOADING or UNAVAILABLE."""
        async with self._translating("list its models"):
            index = await self._client.get_model_repository_index(self._admin, client_timeout=CALL_TIMEOUT_S)
        return {Version(each.name, int(each.version)): each.state for each in index.models if each.version}

    async def is_loaded(self, version: Version) -> bool:
        """Even if its process has died. Triton's readiness call would not do: its answer then differs by release."""
        return (await self.index()).get(version) == "READY"

    async def load(self, model: str) -> None:
        async with self._loading[model], self._translating(f"load {model}"):
            await self._client.load_model(model, self._admin, client_timeout=LOAD_TIMEOUT_S)

    async def load_ensemble(self, versions: Versions) -> None:
        """A copy of the ensemble that names its parts' versions, so that loading newer ones cannot change a reply."""
        config = _parse((resources.files("affect_models") / ENSEMBLE / "config.pbtxt").read_text(), ENSEMBLE)
        config.name, _ = ensemble_of(versions)
        for step in config.ensemble_scheduling.step:
            step.model_version = versions[step.model_name]
        text = json_format.MessageToJson(config, preserving_proto_field_name=True)
        async with self._translating(f"load {config.name}"):
            files = {"file:1/placeholder": b" "}  # stands for the version folder
            await self._client.load_model(config.name, self._admin, text, files, LOAD_TIMEOUT_S)

    async def unload(self, model: str) -> None:
        async with self._translating(f"unload {model}"):
            await self._client.unload_model(model, self._admin, client_timeout=LOAD_TIMEOUT_S)

    async def infer(
        self, version: Version, arrays: Mapping[str, NDArray[Any]], **parameters: bool
    ) -> dict[str, NDArray[Any]]:
        inputs = [
            InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        async with self._translating(f"run {version}"):
            result = await self._client.infer(
                version.model, inputs, str(version.number), client_timeout=CALL_TIMEOUT_S, parameters=parameters
            )
        return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}

    async def close(self) -> None:
        await self._client.close()

    @contextlib.asynccontextmanager
    async def _translating(self, action: str) -> AsyncIterator[None]:
        call = asyncio.timeout(None)
        try:
            async with call:
                self._calls.add(call)
                yield
        except TimeoutError as error:
            raise BackendError(f"Triton at {self.address} fell silent, and did not {action}") from error
        except InferenceServerException as error:
            cause = error.message().partition("\n\nAt:")[0]  # what follows is a traceback
            kind = DeadModelError if cause.endswith("is not healthy.") else BackendError
            raise kind(f"Triton at {self.address} could not {action}: {cause}") from error
        finally:
            self._calls.discard(call)


def worth_asking(tritons: Sequence[Triton]) -> Sequence[Triton]:
    """Those that are not known to be silent. If all are, they are all asked, so that the cause is reported."""
    return [triton for triton in tritons if not triton.silent_since] or tritons


async def answering(tritons: Sequence[Triton]) -> list[Triton]:
    return list(itertools.compress(tritons, await asyncio.gather(*(triton.is_live() for triton in tritons))))


async def wait_until_live(tritons: Sequence[Triton], timeout_s: float) -> None:
    """Until one of them is."""
    deadline = time.monotonic() + timeout_s
    while not await answering(tritons):
        if time.monotonic() > deadline:
            await tritons[0].require_live(f"answer within {timeout_s:g} s")  # which names the cause
        await asyncio.sleep(0.05)


def ensemble_of(versions: Versions) -> Version:
    return Version("_".join([ENSEMBLE, *(str(versions[part]) for part in PARTS)]), 1)


def parts_of(model: str) -> list[Version]:
    """What an `ensemble_of` is made of. Empty for any other model."""
    name, *numbers = model.split("_")
    pinned = name == ENSEMBLE and len(numbers) == len(PARTS) and all(map(str.isdecimal, numbers))
    return list(map(Version, PARTS, map(int, numbers), strict=True)) if pinned else []


def read_config(path: Path) -> Any:
    return _parse(path.read_text(encoding="utf-8-sig"), path)


def gpu_of(config: Path) -> int | None:
    groups = read_config(config).instance_group
    return next((min(group.gpus, default=0) for group in groups if group.kind == group.KIND_GPU), None)


def _parse(text: str, source: Path | str) -> Any:
    try:
        return text_format.Parse(text, model_config_pb2.ModelConfig())
    except text_format.ParseError as error:
        raise BackendError(f"{source} is not a Triton config: {error}") from error
