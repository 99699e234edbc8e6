import shutil
import subprocess
import sys

import grpc
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import tiny
import tiny_rdr
from affect_export.layers import Affine
from affect_loadtest.local import local_service
from affect_server.backend.chooser import Chooser
from affect_server.backend.part import Part, PartSettings
from affect_server.backend.session import open_session
from affect_server.cli import main
from affect_server.client import Client
from affect_server.prompt import Prompt
from affect_server.rdr.bank import read_entries
from affect_server.reply import Reply, Request, Sampling
from affect_server.repository import PARTS, Manifest, Repository
from affect_server.scheduler import Limits, Scheduler
from affect_server.staging import staged
from affect_server.step import read_results
from affect_training.examples import Example
from affect_training.rdr import component


def test_both_precisions_pass_the_gate_and_record_it(checkpoint, repository):
    tiny.run("export", "--checkpoint", checkpoint, "--repository", repository, "--precision", "fp32")
    int8, fp32 = (Manifest.load(repository / "lm_b" / version) for version in "12")
    assert (int8.precision, fp32.precision) == ("int8", "fp32")
    assert 0 < int8.parity["kl"] < 0.02
    assert fp32.parity["max_log_probability_error"] < 1e-3
    assert [Repository(repository).versions(part) for part in PARTS] == [[1, 2]] * 3


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1.01), ("fp16", 1.2), ("int8", 2.0)])
def test_a_wrong_graph_fails_the_gate_and_leaves_nothing(checkpoint, tmp_path, monkeypatch, capsys, precision, error):
    right = Affine.of
    monkeypatch.setattr(Affine, "of", lambda layer: Affine(right(layer).weight * error, right(layer).bias))
    assert main(["export", f"--checkpoint={checkpoint}", f"--repository={tmp_path}", f"--precision={precision}"]) == 1
    assert "fails the parity gate" in capsys.readouterr().err
    assert not list(tmp_path.rglob("model.onnx*"))


def test_fp16_passes_its_gate_on_a_cpu(checkpoint, components, tmp_path):
    for source in (checkpoint, components / "affective"):
        tiny.run("export", "--checkpoint", source, "--repository", tmp_path, "--precision", "fp16")
    for model in ("lm_b", "affective_generator"):
        manifest = Manifest.load(tmp_path / model / "1")
        assert manifest.precision == "fp16"
        assert 0 < abs(manifest.parity["kl"]) < 0.001


def test_parts_are_versioned_separately(checkpoint, repository):
    tiny.run("export", "--checkpoint", checkpoint, "--repository", repository, "--models", "ecc_layer")
    assert [Repository(repository).versions(part) for part in PARTS] == [[1], [1, 2], [1]]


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


def test_a_wrong_encoder_fails_the_gate(components, tmp_path, monkeypatch, capsys):
    right = Affine.of
    monkeypatch.setattr(Affine, "of", lambda layer: Affine(right(layer).weight.roll(1, 0), right(layer).bias))
    assert main(["export", f"--checkpoint={components / 'discriminator'}", f"--repository={tmp_path}"]) == 1
    assert "fails the parity gate" in capsys.readouterr().err
    assert not Repository(tmp_path).versions("discriminator")


@pytest.mark.parametrize("name", ["discriminator", "retriever", "affective"])
def test_components_pass_the_gate_in_fp32(components, repository, name, capsys):
    tiny.run("export", "--checkpoint", components / name, "--repository", repository, "--precision", "fp32")
    assert f"{name} parity: max_" in capsys.readouterr().out


def test_torchscript_models_load_in_triton_and_agree_with_onnx(components, tmp_path, client):
    tiny_rdr.export_all(components, tmp_path, "--format", "torchscript")
    tiny.run("index", components / "bank.csv", "--repository", tmp_path)
    assert (tmp_path / "matcher" / "2" / "model.pt").exists()
    assert 'backend: "pytorch"' in (tmp_path / "retriever" / "config.pbtxt").read_text()
    with local_service(tmp_path, "--flows=retrieve") as service, Client(service.address) as scripted:
        for ranker in ("encoder", "smn", "msn"):
            ours, theirs = (each.retrieve(tiny_rdr.ask_about("soup"), ranker=ranker) for each in (scripted, client))
            assert ours.text == theirs.text
        [ours], [theirs] = (each.classify("The soup was great.").results for each in (scripted, client))
        assert ours.positive == pytest.approx(theirs.positive, abs=0.01)
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            scripted.generate("hi")


def test_formats_are_never_mixed_in_one_model(components, repository, capsys):
    assert (
        main(["export", f"--checkpoint={components / 'smn'}", f"--repository={repository}", "--format=torchscript"])
        == 1
    )
    assert "has matcher as onnx" in capsys.readouterr().err


def test_a_new_retriever_takes_over_the_users_replies(components, repository):
    tiny.run("export", "--checkpoint", components / "retriever", "--repository", repository)
    starter, own, carried = (read_entries(repository / "retriever" / version) for version in "123")
    assert len({entry.text for entry in starter}) >= 2000
    assert carried == own != starter


@pytest.mark.parametrize("version", ["discriminator/1", "retriever/1", "matcher/1", "matcher/2"])
def test_configs_name_each_size_that_a_graph_fixes_as_tritons_own_backend_demands(exported, version):
    config = text_format.Parse(
        ((exported / version).parent / "config.pbtxt").read_text(), model_config_pb2.ModelConfig()
    )
    session = open_session(exported / version / "model.onnx", 1)
    for stated, actual in zip(
        [*config.input, *config.output], session.get_inputs() + session.get_outputs(), strict=True
    ):
        batch, *sizes = (size if isinstance(size, int) else -1 for size in actual.shape)
        assert (stated.name, batch, len(stated.dims)) == (actual.name, -1, len(sizes))
        assert all(size in (-1, dim) for size, dim in zip(sizes, stated.dims, strict=True))


def test_a_generator_scores_text_as_pytorch_does(components, repository):
    tiny.run("export", "--checkpoint", components / "neutral", "--repository", repository, "--precision", "fp32")
    model, config = component.load(components / "neutral")
    example = Example(Prompt((3,)), component.prompt_encoder(config).encode("The soup was there."))
    reply = Reply(Request(example.prompt, Sampling(seed=0, max_tokens=64), scoring=True), None, ())
    reply.tokens += example.reply
    scheduler = Scheduler(Limits(), 0)
    scheduler.add(reply)
    step = scheduler.next_batch(0).step
    part = Part(repository / "neutral_generator" / "2", PartSettings())
    tokens = Chooser(repository, part).choose(
        step.sequences, *part.predict(step.sequences, step.tokens, None), step.sampling
    )
    expected = model([example]).log_softmax(1)[range(len(example.reply)), example.reply].sum()
    assert read_results(step.sequences, tokens)[0].log_probability == pytest.approx(expected.item(), abs=1e-3)


def test_a_start_with_nothing_missing_does_not_wait_for_a_running_export(checkpoint, repository):
    command = sys.executable, "-m", "affect_server", "export", "--only-missing", f"--checkpoint={checkpoint}"
    with staged(Repository(repository)):
        assert subprocess.run([*command, f"--repository={repository}"], timeout=120).returncode == 0
