"""What can be checked of the GPU path without one. `affectserve bench-gpu` checks the rest."""

from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

import tiny
from affect_export import devices
from affect_export.parity import Target
from affect_loadtest.bench import gpu as gpu_bench
from affect_loadtest.bench import random_weights
from affect_server.backend import cuda
from affect_server.backend.chooser import Chooser
from affect_server.backend.part import Part, PartSettings
from affect_server.backend.runner import Runner
from affect_server.cli import main
from affect_server.errors import AffectError
from affect_server.reply import Reply, Request, Sampling
from affect_server.repository import PARTS, Manifest, Repository
from affect_server.scheduler import Limits, Scheduler
from affect_server.step import read_results
from affect_server.tokenizer import read_tokenizer
from affect_server.triton import read_config
from checks import refusal

without_gpu = pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="has CUDA")


class DeviceArray(np.ndarray):
    def set(self, values):
        self[...] = values


class NumpyAsCupy(Mock):
    """Lets `CudaRunner` keep its books on a CPU. No kernel, stream or CUDA graph is tested by it."""

    def __getattr__(self, name):
        own = {"asnumpy": np.asarray, "empty": lambda *spec: np.empty(*spec).view(DeviceArray)}
        return own.get(name) or (getattr(np, name) if name in np.__all__ else super().__getattr__(name))


@pytest.fixture
def pretended_gpu(monkeypatch):
    """The shapes of the steps that were replayed."""
    for module in (cuda, devices):
        monkeypatch.setattr(module, "find_gpu", lambda _: NumpyAsCupy())
    monkeypatch.setattr(cuda.CudaRunner, "_open", Runner._open)
    replay, shapes = cuda.CudaRunner.replay, set()
    monkeypatch.setattr(
        cuda.CudaRunner, "replay", lambda self, *step: shapes.add(step[0]["pad_index"].shape) or replay(self, *step)
    )
    return shapes


def write(root, requests, gpu):
    """The replies, from the serving code without Triton. Each guesses that it will go on as the first did."""
    lm_a, ecc_layer, lm_b = (Part(root / part / "1", PartSettings(cache_bytes=2**22, gpu=gpu)) for part in PARTS)
    chooser, scheduler = Chooser(root / "lm_b" / "1", lm_b), Scheduler(Limits(max_running=5), 16)
    replies = [Reply(request, read_tokenizer(root / "lm_a" / "1"), ()) for request in requests]
    for reply in replies:
        reply.tokens += [5, 6] * reply.request.scoring
        scheduler.add(reply)
    while batch := scheduler.next_batch(0):
        sequences, _ = step = batch.step.sequences, batch.step.tokens
        predictions = lm_b.predict(*step, ecc_layer.forward(*step, lm_a.forward(*step, None)))
        results = read_results(sequences, chooser.choose(sequences, *predictions, batch.step.sampling))
        guesses = [replies[0].tokens[len(each.tokens) + 1 :][:3] for each in batch.replies]
        scheduler.record(batch, [own._replace(proposed=g) for own, g in zip(results, guesses, strict=False)], 0)
    return replies


def test_the_gpu_paths_padding_and_sampling_give_the_cpus_replies(pretended_gpu, checkpoint, encoder, tmp_path):
    tiny.run("export", "--checkpoint", checkpoint, "--repository", tmp_path, "--device", "gpu")
    assert Manifest.load(tmp_path / "lm_b" / "1").precision == "fp16"
    assert read_config(tmp_path / "lm_b" / "config.pbtxt").instance_group[0].gpus == [0]
    pretended_gpu.clear()
    requests = [
        Request(
            encoder.prompt([encoder.encode(tiny.TURNS[at % 3])], emotion="joy"),
            Sampling(seed=at % 2, max_tokens=4 + 3 * at, temperature=at % 3 / 2),
            control_strength=1 + at % 4 // 3,
            scoring=at == 7,
        )
        for at in range(12)
    ]
    on_gpu, on_cpu = (write(tmp_path, requests, gpu) for gpu in (0, None))
    assert sum(ours.tokens == theirs.tokens for ours, theirs in zip(on_gpu, on_cpu, strict=True)) >= 10  # it rounds
    assert on_gpu[7].log_probability == pytest.approx(on_cpu[7].log_probability, abs=0.05)
    assert {longest for _, longest in pretended_gpu} == {1, 5}
    assert {slots for slots, _ in pretended_gpu} <= {1, 2, 4, 8}


@without_gpu
def test_asking_for_a_gpu_where_none_works_is_an_error(checkpoint, tmp_path, capsys):
    for command in (
        ["export", "--device=gpu", f"--checkpoint={checkpoint}", f"--repository={tmp_path}"],
        ["bench-gpu"],
    ):
        assert main(command) == 1
        assert "no CUDA" in capsys.readouterr().err
    assert "KIND_CPU" in (tmp_path / "lm_a" / "config.pbtxt").read_text()


@without_gpu
def test_a_gpu_instance_never_runs_on_the_cpu(settled):
    devices.set_device(Repository(settled), "lm_b", Target("fp16", 0))
    assert "GPU" in refusal(settled, "--flows=generate")


def test_a_gpu_takes_fp16_alone(exported, checkpoint, tmp_path, capsys):
    with pytest.raises(AffectError, match="--precision fp16"):
        Part(exported / "lm_b" / "1", PartSettings(gpu=0))
    assert main(
        ["export", "--device=gpu", "--precision=int8", f"--checkpoint={checkpoint}", f"--repository={tmp_path}"]
    )
    assert "--precision fp16" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--only-missing"]])
def test_a_repository_with_versions_keeps_its_device(checkpoint, repository, capsys, flags):
    assert main(["export", "--device=gpu", f"--checkpoint={checkpoint}", f"--repository={repository}", *flags]) == 1
    assert "another --repository" in capsys.readouterr().err


def test_gpu_configs_have_one_instance_and_room_for_256_replies(tmp_path):
    (repository := Repository(tmp_path)).prepare()
    for part, blocks in zip(PARTS, (6, 1, 18), strict=True):
        for _ in range(2):
            devices.set_device(repository, part, Target("fp16", 0))
        config = read_config(repository.config(part))
        [group] = config.instance_group
        assert (group.kind, group.count, list(group.gpus)) == (group.KIND_GPU, 1, [0])
        assert 256 <= int(config.parameters["cache_bytes"].string_value) // (325 * blocks * 2 * 1024 * 2) < 512


def test_the_check_of_served_replies_passes_a_service_whose_seeds_hold(service):
    assert gpu_bench.count_same_replies(service.address) == gpu_bench.REPLIES


def test_random_weights_pass_the_fp16_gate_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(random_weights, "SHAPE", {"n_layer": 4, "n_head": 2, "n_embd": 64, "vocab_size": 1500})
    source = random_weights.write_random_checkpoint(tmp_path)
    tiny.run("export", "--checkpoint", source, "--repository", tmp_path / "models", "--precision", "fp16")
    assert Manifest.load(tmp_path / "models" / "lm_b" / "1").parity["token_count"] > 500
