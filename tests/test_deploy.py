"""The Compose file and the Kubernetes manifests, as far as they go without a container engine or a cluster.

Checks that need docker-compose, kustomize, promtool or prometheus are skipped where that is not on the PATH.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from affect_server import cli, launcher, runtime, security, telemetry
from affect_server.access import Access
from affect_server.client import Client
from affect_server.repository import MODELS
from affect_server.triton import read_config
from checks import eventually

ROOT = Path(__file__).parents[1]
MONITORING, KUBERNETES = ROOT / "deploy" / "monitoring", ROOT / "deploy" / "kubernetes"
SECRETS = {"AFFECTSERVE_ADMIN_TOKEN": "admin-secret-of-the-tests", "AFFECTSERVE_API_KEY": "api-key-of-the-tests"}
COMPOSE = re.sub(r"\$\{(\w+):\?.*?}", lambda match: SECRETS[match[1]], (ROOT / "docker-compose.yml").read_text())
SERVICES = yaml.safe_load(COMPOSE)["services"]
MANIFESTS = {
    each["kind"]: each for path in KUBERNETES.glob("base/[!k]*.yaml") for each in yaml.safe_load_all(path.read_text())
}
POD = MANIFESTS["Deployment"]["spec"]["template"]["spec"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
BIN = Path(sys.executable).parent


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def composed(copy_settled, tmp_path_factory):
    """The default services as processes. Only addresses change: each gets a free port on loopback."""
    root, folder = copy_settled(), tmp_path_factory.mktemp("compose")
    ports = {port: str(launcher.claim(0)) for port in ("8001", "50051", "9090", "8089")}
    program, libraries = launcher._lay_out_wheel(runtime.ready(), folder / "backends")  # as the image's own Triton
    binary = folder / "tritonserver"
    binary.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={shlex.quote(":".join(libraries))} exec {shlex.join(program)} "$@"')
    binary.chmod(0o755)

    def local(words):
        hosts = r"0\.0\.0\.0|\b(triton|orchestrators)(?=:)"
        words = [re.sub(hosts, "127.0.0.1", word).replace("/usr/src/affectserve", str(ROOT)) for word in words]
        return [BIN / words[0], *(re.sub("|".join(ports) + "$", lambda port: ports[port[0]], w) for w in words[1:])]

    def command(name, *more):
        service = SERVICES[name]
        image = {"AFFECTSERVE_REPOSITORY": str(root), "AFFECTSERVE_BINARY": str(binary)}
        words = [*service.get("entrypoint", ["affectserve"]), *service["command"], *more]
        return local(words), os.environ | image | service.get("environment", {})

    with contextlib.ExitStack() as stack:
        words, environment = command("export")
        output(*words, env=environment)
        for name, port in (("triton", "8001"), ("affectserve", "50051")):
            words, environment = command(name, f"--port={port}")
            stack.enter_context(running(*words, env=environment, stderr=subprocess.DEVNULL))
            check = local(SERVICES[name]["healthcheck"]["test"][1:])
            eventually(lambda check=check: not subprocess.run(check, capture_output=True).returncode, 120)
        yield ports, command


def test_the_services_commands_serve_both_flows_as_they_are_wired(composed):
    with Client(f"127.0.0.1:{composed[0]['50051']}", access=Access(api_key=SECRETS["AFFECTSERVE_API_KEY"])) as client:
        assert client.generate("hi", min_tokens=3).output_token_count >= 3
        assert client.rewrite("The soup was awful.", "positive").satisfied


def test_every_containers_flags_parse_and_pass_the_guards():
    commands = [each["command"] for each in SERVICES.values() if "build" in each and "entrypoint" not in each]
    commands += [each["args"] for each in POD["initContainers"] + POD["containers"]]
    assert len(commands) == 9
    for command in commands:
        _, settings = cli.parse(command)
        if command[0] == "serve":
            assert security.checked_host(settings, has_keys=True) == "0.0.0.0"
            assert settings.drain_s < 30


def test_compose_pins_its_images_and_publishes_on_loopback_and_triton_only_for_admins():
    for name, service in SERVICES.items():
        assert re.search(r":v?\d+\.\d+", service["image"])
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        assert "healthcheck" in service or name.startswith("export")
        assert "build" in service or not service["user"].startswith("0")
        if name.startswith("triton") and service.get("profiles") != ["admin"]:
            assert ("ports" not in service, service["networks"]) == (True, ["models"])


def test_every_model_has_a_config_that_fits_tritons_schema():
    assert [read_config(ROOT / "model_repository" / model / "config.pbtxt").name for model in MODELS] == list(MODELS)


def test_queries_and_the_autoscaler_name_only_metrics_that_exist():
    known = {
        family.name
        for value in vars(telemetry).values()
        if hasattr(value, "_labelnames")
        for family in value.describe()
    }
    text = " ".join([*QUERIES, *(rule["expr"] for rule in RULES), str(MANIFESTS["HorizontalPodAutoscaler"])])
    named = {re.sub("_(total|bucket|sum|count)$", "", name) for name in re.findall(r"affectserve_\w+", text)}
    assert "affectserve_queue_depth" in named
    assert named <= known


def validate(manifests):
    return {kubernetes_validate.validate(each, "1.33", strict=True) and each["kind"] for each in manifests}


def test_the_manifests_fit_the_kubernetes_schemas():
    assert len(validate(MANIFESTS.values())) == 5


@needs("kustomize")
@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_kustomize_builds_valid_manifests(overlay):
    built = output("kustomize", "build", KUBERNETES / overlay)
    assert validate(yaml.safe_load_all(built)) == set(MANIFESTS)
    assert ("nvidia.com/gpu" in built) == (overlay == "gpu")
    claims = re.findall(r"ame: (affectserve-\S*models)", built)  # the claim's own name, and the pod's for it
    assert claims == ["affectserve-gpu-models" if overlay == "gpu" else "affectserve-models"] * 2


@needs("docker-compose")
def test_compose_reads_the_file_and_insists_on_the_secrets():
    command = "docker-compose", "--env-file=/dev/null", "--profile=*", "config", "--services"
    assert set(output(*command, cwd=ROOT, env=os.environ | SECRETS).split()) == set(SERVICES)
    without = {name: value for name, value in os.environ.items() if name not in SECRETS}
    assert subprocess.run(command, cwd=ROOT, env=without, capture_output=True).returncode


@needs("promtool")
def test_promtool_passes_the_config_and_each_alert_fires_when_it_should():
    assert f"{len(RULES)} rules found" in output("promtool", "check", "config", MONITORING / "prometheus.yml")
    assert "SUCCESS" in output("promtool", "test", "rules", Path(__file__).with_name("alerts.yml"))


@needs("prometheus")
def test_every_dashboard_query_has_data_under_locusts_load(composed, tmp_path):
    (ports, command), address = composed, f"127.0.0.1:{launcher.claim(0)}"
    scraping = {"job_name": "affectserve", "static_configs": [{"targets": [f"127.0.0.1:{ports['9090']}"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scraping]}
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def values(query):
        with direct.open(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}") as response:
            return [each["value"][1] for each in json.load(response)["data"]["result"] if each["value"][1] != "NaN"]

    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with running("prometheus", *flags, cwd=tmp_path, stderr=subprocess.DEVNULL):
        words, environment = command("locust", "--headless", "--users=10", "--spawn-rate=10", "--run-time=15s")
        output(*words, env=environment, stderr=subprocess.DEVNULL)
        assert [query for query in QUERIES if not values(query)] == []
