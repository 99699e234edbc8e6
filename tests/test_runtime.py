"""Installing the environment that Triton's backends run in."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from affect_server import runtime
from affect_server.cli import main
from affect_server.errors import AffectError


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "HOME", tmp_path / "triton")
    return runtime.HOME


@pytest.fixture
def installs(home, monkeypatch):
    """What pip would have been asked for. uv is real."""
    asked, run = [], runtime._run
    monkeypatch.setattr(runtime, "_run", lambda *words: asked.append(words) if words[0] == "pip" else run(*words))
    return asked


def test_the_backends_get_numpy_1_and_our_code_and_nothing_else_of_ours():
    code = "import numpy, affect_server.backend.part; print(numpy.__version__); import grpc"
    done = subprocess.run([runtime.ready().folder / "bin" / "python3", "-c", code], capture_output=True, text=True)
    assert done.stdout.startswith("1.")
    assert "No module named 'grpc'" in done.stderr


def test_it_installs_once_for_services_that_start_together_and_torch_only_when_asked(installs):
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(runtime.ready, [False] * 4))) == 1
    assert len(installs) == 2
    assert runtime.TORCH not in installs[-1]
    runtime.ready(torchscript=True)
    assert runtime.TORCH in installs[-1]
    runtime.ready()
    runtime.ready(torchscript=True)
    assert len(installs) == 4


def test_new_pins_and_a_lost_python_are_installed_again(installs, monkeypatch):
    runtime.ready()
    monkeypatch.setitem(runtime.PACKAGES, "cpu", ["numpy==1.26.5"])
    python = runtime.ready().folder / "bin" / "python"
    assert "numpy==1.26.5" in installs[-1]
    python.unlink()
    assert runtime.ready().libpython.exists()
    assert (python.exists(), len(installs)) == (True, 6)


def test_a_failed_install_gives_pips_reason_and_is_tried_again(home, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    for _ in range(2):
        with pytest.raises(AffectError, match=r"(?s)needs a package index.*nvidia-pytriton"):
            runtime.ready()


def test_a_python_that_triton_cannot_use_is_refused_and_what_was_installed_stays(installs, capsys):
    before = runtime.ready()
    assert main(["install-triton", f"--python={sys.executable}"]) == 1
    assert "cannot run on Python 3.14" in capsys.readouterr().err
    assert (runtime.ready(), len(installs)) == (before, 2)


def test_the_command_keeps_what_is_installed_unless_it_names_a_python(installs):
    for flags, count in (([], 2), ([], 2), ([f"--python={runtime.PYTHONS}"], 4)):
        assert (main(["install-triton", *flags]), len(installs)) == (0, count)


def test_a_folder_that_cannot_be_written_is_named(home):
    home.touch()
    with pytest.raises(AffectError, match=f"cannot write to {home}.*install-triton"):
        runtime.ready()


@pytest.mark.parametrize(("libc", "cause"), [(("glibc", "2.31"), "glibc 2.35"), (("", ""), "needs Linux")])
def test_an_unsupported_platform_is_told_what_to_do(monkeypatch, capsys, tmp_path, libc, cause):
    monkeypatch.setattr(runtime.platform, "libc_ver", lambda: libc)
    assert main(["serve", f"--repository={tmp_path}"]) == 1
    message = capsys.readouterr().err
    assert cause in message
    assert "--triton HOST:PORT" in message
