"""Swaps and rollbacks under load: of an ECC-layer by `publish`, and of all three parts by Triton's own load API."""

import asyncio
import dataclasses
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import tritonclient.grpc

from affect_loadtest.drills.rig import STREAMS, Finding, Rig, at_least, at_most, failures, more_replies, until
from affect_server.client import AdminClient
from affect_server.repository import ENSEMBLE, PARTS, Manifest
from affect_server.routing import Routing, Versions
from affect_server.staging import staged
from affect_server.triton import ADMIN_HEADER

CHANGES = 20
NOISE = 0.05


def write_variant(source: Path, target: Path, seed: int, backbone: str | None = None) -> None:
    """A version that answers differently: its biases and gains are a little off."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    graph, rng = onnx.load(source / "model.onnx", load_external_data=False), np.random.default_rng(seed)
    for tensor in graph.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) == 1 and len(tensor.raw_data) > 64:
            values = np.frombuffer(tensor.raw_data, np.float32)
            tensor.raw_data = (values * rng.normal(1, NOISE, len(values))).astype(np.float32).tobytes()
    onnx.save(graph, target / "model.onnx")
    manifest = Manifest.load(source)
    dataclasses.replace(manifest, backbone=backbone or manifest.backbone).save(target)


class Swapper:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._repository = rig, rig.repository
        self._secret = rig.repository.admin_token_path.read_text()
        self._first = self.serving()
        self.kinds = {self._first["ecc_layer"]: "first"}  # by the ECC-layer's version

    def serving(self) -> Versions:
        return Routing.of(self._repository).routes[ENSEMBLE].serving

    def publish_layer(self) -> None:
        versions = self._add(["ecc_layer"], "layer", None, to_shelf=True)
        with AdminClient(self._rig.service.address, self._secret) as admin:
            admin.publish(versions)

    def load_all_parts(self) -> None:
        self._add(list(PARTS), "all", f"drill-{len(self.kinds)}", to_shelf=False)
        with tritonclient.grpc.InferenceServerClient(self._rig.service.triton_address) as triton:
            triton.load_model("ecc_layer", {ADMIN_HEADER: self._secret})

    def roll_back(self) -> None:
        with AdminClient(self._rig.service.address, self._secret) as admin:
            admin.roll_back(ENSEMBLE)

    async def change(self, how: Callable[[], None]) -> float:
        """Seconds until the new versions serve."""
        before, started = self.serving(), time.monotonic()
        await asyncio.to_thread(how)
        await until(lambda: self.serving() != before, "the swap")
        return time.monotonic() - started

    def _add(self, parts: list[str], kind: str, backbone: str | None, to_shelf: bool) -> Versions:
        with staged(self._repository, to_shelf) as staging:
            for part in parts:
                write_variant(self._repository.find(part, self._first[part]), staging.add(part), len(parts), backbone)
        self.kinds[dict(staging.added)["ecc_layer"]] = kind
        return dict(staging.added)


async def run(rig: Rig) -> list[Finding]:
    swapper, calls = Swapper(rig), rig.calls(2 * STREAMS)
    own = {"first": await rig.texts(calls)}
    for kind, how in (("layer", swapper.publish_layer), ("all", swapper.load_all_parts)):
        await swapper.change(how)
        await asyncio.sleep(0.1)  # the file is written just before the switch
        own[kind] = await rig.texts(calls)
        await swapper.change(swapper.roll_back)
    cycle, times_s = [swapper.publish_layer, swapper.roll_back, swapper.load_all_parts, swapper.roll_back], []
    async with rig.health() as health, rig.load(calls) as done:
        for at in range(rig.scaled(CHANGES)):
            await more_replies(done)
            times_s.append(await swapper.change(cycle[at % len(cycle)]))
        await more_replies(done, 2 * STREAMS)
    await until(lambda: all(len(rig.repository.versions(part)) == 1 for part in PARTS), "retired versions to unload")
    answered = [(at, each.response) for at, each in done if each.response.model_versions]
    wrong = sum(each.text != own[swapper.kinds[each.model_versions["ecc_layer"]]][at] for at, each in answered)
    return [
        Finding("swaps and rollbacks", len(times_s)),
        Finding("replies", len(done)),
        at_most("failed requests", failures(done), 0),
        at_most("replies unlike their version's own", wrong, 0),
        at_least(
            "prompts that the three kinds of version answer apart",
            sum(len(set(each)) == 3 for each in zip(*own.values(), strict=True)),
            1,
        ),
        at_most("times that health was NOT_SERVING", sum(not serving for _, serving in health), 0),
        Finding("longest swap, s", round(max(times_s), 1)),
    ]
