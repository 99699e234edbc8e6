import json
import shutil

import pytest

import tiny
from affect_export.layers import Affine
from affect_server.cli import main
from affect_server.errors import AffectError
from affect_server.repository import PARTS, Manifest, Repository


def test_both_precisions_pass_the_gate_and_record_it(checkpoint, repository):
    tiny.run("export", "--checkpoint", checkpoint, "--repository", repository, "--precision", "fp32")
    int8, fp32 = (Manifest.load(repository / "lm_b" / version) for version in "12")
    assert (int8.precision, fp32.precision) == ("int8", "fp32")
    assert 0 < int8.parity["kl"] < 0.02
    assert fp32.parity["max_log_probability_error"] < 1e-3
    assert Repository(repository).newest_set() == dict.fromkeys(PARTS, 2)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1.01), ("int8", 2.0)])
def test_a_wrong_graph_fails_the_gate_and_leaves_nothing(checkpoint, tmp_path, monkeypatch, capsys, precision, error):
    right = Affine.of
    monkeypatch.setattr(Affine, "of", lambda layer: Affine(right(layer).weight * error, right(layer).bias))
    assert main(["export", f"--checkpoint={checkpoint}", f"--repository={tmp_path}", f"--precision={precision}"]) == 1
    assert "fails the parity gate" in capsys.readouterr().err
    assert not list(tmp_path.rglob("model.onnx*"))


def test_parts_are_versioned_separately(checkpoint, repository):
    tiny.run("export", "--checkpoint", checkpoint, "--repository", repository, "--models", "ecc_layer")
    assert Repository(repository).newest_set() == {"lm_a": 1, "ecc_layer": 2, "lm_b": 1}


def test_a_part_that_nothing_could_serve_is_refused(checkpoint, tmp_path, capsys):
    assert main(["export", f"--checkpoint={checkpoint}", f"--repository={tmp_path}", "--models=ecc_layer"]) == 1
    assert "no lm_a from this checkpoint's backbone" in capsys.readouterr().err


def test_only_missing_finishes_an_export_that_was_killed(checkpoint, repository):
    staged = Repository(repository).state / "staging" / "lm_b"
    staged.parent.mkdir()
    (repository / "lm_b" / "1").rename(staged)
    tiny.run("export", "--checkpoint", checkpoint, "--repository", repository, "--only-missing")
    assert [Repository(repository).versions(part) for part in PARTS] == [[1], [1], [1]]
    assert not staged.exists()


def test_parts_of_different_backbones_are_never_mixed(repository):
    newer = shutil.copytree(repository / "ecc_layer" / "1", repository / "ecc_layer" / "2")
    manifest = json.loads((newer / "manifest.json").read_text())
    (newer / "manifest.json").write_text(json.dumps(manifest | {"backbone": "other"}))
    assert Repository(repository).newest_set()["ecc_layer"] == 1
    shutil.rmtree(repository / "ecc_layer" / "1")
    with pytest.raises(AffectError, match="from one backbone"):
        Repository(repository).newest_set()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("ecc_layer.safetensors", b"cut", "cannot read"),
        ("config.json", b"{", "not a checkpoint"),
        ("config.json", b'{"format_version": 99}', "format 99"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_cause(checkpoint, tmp_path, capsys, name, data, cause):
    damaged = shutil.copytree(checkpoint, tmp_path / "damaged")
    (damaged / name).write_bytes(data)
    assert main(["export", f"--checkpoint={damaged}", f"--repository={tmp_path / 'repository'}"]) == 1
    assert cause in capsys.readouterr().err
