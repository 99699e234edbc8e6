import io
import json
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import tiny
from affect_server.cli import COMMANDS, main, parse
from affect_server.serve import ServeSettings

ROOT = Path(__file__).parents[1]


def test_generate_prints_the_reply_or_json(service, client, capsys):
    expected = client.generate(["hi", "how are you?"], emotion="joy", seed=3)
    arguments = "generate", "hi", "how are you?", "--server", service.address, "--emotion", "joy", "--seed", 3
    tiny.run(*arguments)
    assert capsys.readouterr().out == expected.text + "\n"
    tiny.run(*arguments, "--json")
    printed = json.loads(capsys.readouterr().out)
    assert (printed["text"], printed["output_token_count"]) == (expected.text, expected.output_token_count)


def test_a_flag_beats_its_variable(service, monkeypatch, capsys):
    for name, value in {
        "SERVER": service.address,
        "JSON": "1",
        "MIN_TOKENS": "2",
        "MAX_TOKENS": "9",
        "STOP": "@,#",
    }.items():
        monkeypatch.setenv(f"AFFECTSERVE_{name}", value)
    tiny.run("generate", "hi", "--max-tokens", 2)
    assert json.loads(capsys.readouterr().out)["output_token_count"] == 2


@pytest.mark.parametrize(("name", "cause"), [("JSON", "expected true or false"), ("SEED", "invalid int")])
def test_a_bad_variable_is_named(monkeypatch, capsys, name, cause):
    monkeypatch.setenv(f"AFFECTSERVE_{name}", "maybe")
    assert main(["generate", "hi"]) == 1
    assert f"AFFECTSERVE_{name}: {cause}" in capsys.readouterr().err


def test_chat_keeps_the_dialogue_and_obeys_commands(service, client, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("hi\n/emotion sadness\n/content the rice\nagain\n/reset\nhi\n/quit\nunread\n")
    )
    tiny.run("chat", "--server", service.address, "--seed", 1)
    first = client.generate("hi", seed=1).text
    second = client.generate(["hi", first, "again"], emotion="sadness", content="the rice", seed=1).text
    assert capsys.readouterr().out.splitlines() == [
        first,
        second,
        client.generate("hi", emotion="sadness", seed=1).text,
    ]


def test_failures_are_one_line_that_names_the_cause(service, capsys):
    assert main(["generate", "hi", "--server", service.address, "--top-p", "2"]) == 1
    assert capsys.readouterr().err == "error: INVALID_ARGUMENT: sampling.top_p must be above 0 and at most 1; got 2\n"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["generate", "hi", "--server", f"127.0.0.1:{unused.getsockname()[1]}"]) == 1
    assert "is `affectserve serve` running" in capsys.readouterr().err
    assert main(["serve", "--max-running", "0"]) == 1
    assert "--max-running must be at least 1; got 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [[], *([name] for name in COMMANDS), *([own, name] for own in ("train", "models") for name in COMMANDS[own])],
    ids=str,
)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: {' '.join(['affectserve', *command])}")


def test_the_client_needs_only_grpc_and_protobuf():
    code = (
        "import sys, affect_server.cli, affect_server.talk; print({'numpy', 'torch', 'tokenizers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_stubs_are_those_of_the_proto(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python")]
    protos = [f"affect/v1/{name}_service.proto" for name in ("affect", "admin")]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *protos],
        cwd=ROOT / "protos",
        check=True,
    )
    made = {path.name: path.read_text() for path in tmp_path.rglob("*.py")}
    assert made == {path.name: path.read_text() for path in (ROOT / "protos").rglob("*_pb2*.py")}


def test_the_table_of_settings_names_every_flag_of_serve():
    page = (ROOT / "docs" / "settings.md").read_text().replace("--no-", "--")
    assert [each.name for each in fields(ServeSettings) if f"`--{each.name.replace('_', '-')}`" not in page] == []


@pytest.mark.parametrize(
    ("flags", "variable", "wanted"), [([], "", False), (["--no-worse"], "0", True), ([], "yes", True), ([], "0", False)]
)
def test_a_switch_may_begin_with_no(monkeypatch, flags, variable, wanted):
    monkeypatch.setenv("AFFECTSERVE_NO_WORSE", variable)
    assert parse(["evaluate", *flags])[1].no_worse is wanted
