"""What can be checked of the GPU path without one. `affectserve bench-gpu` checks the rest."""

import onnxruntime
import pytest

import tiny
from affect_export import devices
from affect_export.parity import Target
from affect_loadtest.bench import random_weights
from affect_server.backend.part import Part, PartSettings
from affect_server.cli import main
from affect_server.errors import AffectError
from affect_server.repository import PARTS, Manifest, Repository
from affect_server.triton import read_config
from checks import refusal

without_gpu = pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="has CUDA")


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


def test_a_repository_with_versions_keeps_its_device(checkpoint, repository, capsys):
    assert main(["export", "--device=gpu", f"--checkpoint={checkpoint}", f"--repository={repository}"]) == 1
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


def test_random_weights_pass_the_fp16_gate_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(random_weights, "SHAPE", {"n_layer": 4, "n_head": 2, "n_embd": 64, "vocab_size": 1500})
    source = random_weights.write_random_checkpoint(tmp_path)
    tiny.run("export", "--checkpoint", source, "--repository", tmp_path / "models", "--precision", "fp16")
    assert Manifest.load(tmp_path / "models" / "lm_b" / "1").parity["token_count"] > 500
