"""The wheel, installed outside the checkout beside just the packages that an extra asks for."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from affect_export.export import SHIPPED
from affect_server.repository import ENSEMBLE, MODELS

ROOT = Path(__file__).parents[1]
SITE = Path(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("wheel") / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "[0-9]*", "*.egg-info"))
    build = "wheel", "--quiet", "--no-deps", "--no-build-isolation", f"--wheel-dir={source.parent}", source
    subprocess.run([sys.executable, "-m", "pip", *build], check=True)
    [path] = source.parent.glob("*.whl")
    return path


def install(wheel, folder, *extras):
    """The `affectserve` of a new environment. What the wheel requires is linked from ours."""
    venv.create(folder)
    pip = sys.executable, "-m", "pip", f"--python={folder / 'bin' / 'python'}"
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-compile", wheel], check=True)
    [site] = folder.glob("lib/*/site-packages")
    [own] = importlib.metadata.distributions(path=[str(site)])
    wanted, seen = [("affectserve", extra) for extra in ("", *extras)], set()
    while wanted:
        name, extra = wanted.pop()
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        package = own if name == "affectserve" else importlib.metadata.distribution(name)
        for each in map(Requirement, package.requires or []):
            if not each.marker or each.marker.evaluate({"extra": extra}):
                wanted += [(each.name, extra) for extra in ("", *each.extras)]
        for top in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(SITE / top)
    (folder / "bin" / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    return folder / "bin" / "affectserve", {name for name, _ in seen}


def test_the_wheel_has_the_weights_configs_and_protos(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    wanted = {f"affect_export/weights/{path.relative_to(SHIPPED)}" for path in SHIPPED.glob("*/*")}
    wanted |= {f"affect_models/{model}/config.pbtxt" for model in (*MODELS, ENSEMBLE)}
    for folder in ROOT.glob("*/affect*/__init__.py"):
        if not folder.parts[-3].startswith("."):
            files = [path for path in folder.parent.rglob("*.*") if "__pycache__" not in path.parts]
            wanted |= {str(path.relative_to(folder.parents[1])) for path in files}
    assert "affect/v1/affect_service.proto" in wanted
    assert wanted <= names


def test_a_server_without_torch_serves_both_flows_to_a_client_with_only_grpc(wheel, settled, tmp_path):
    server, server_needs = install(wheel, tmp_path / "server", "server", "cpu")
    client, client_needs = install(wheel, tmp_path / "client")
    assert not {"torch", "transformers"} & server_needs
    assert client_needs <= {"affectserve", "grpcio", "protobuf", "typing-extensions", "typing_extensions"}

    def call(*arguments):
        return subprocess.run([client, *arguments], capture_output=True, text=True, cwd=tmp_path)

    command = server, "serve", "--port=0", "--log-level=warning", f"--repository={settled}"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        try:
            where = "--server=" + next(line for line in process.stdout if "is ready at" in line).split()[-1]
            assert call("generate", "hi", "--min-tokens=3", where).stdout.strip()
            assert "soup" in call("retrieve", "What about the soup?", "--candidates", "Good soup.", where).stdout
            assert "awful" not in (
                call("rewrite", "The soup was awful.", "--polarity=positive", where).stdout or "awful"
            )
        finally:
            process.terminate()
    assert "affectserve[server,cpu]" in call("serve").stderr
