"""The load tests: their measuring against a server with known delays, and their reach against the real one."""

import csv
import json
import shutil
import subprocess
import sys
import time
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import trustme

from affect.v1 import affect_service_pb2 as pb
from affect.v1 import affect_service_pb2_grpc as pb_grpc
from affect_loadtest.local import local_service
from affect_loadtest.rates import highest_passing, next_rate
from affect_loadtest.scenario import Rpc
from affect_server.cli import main
from affect_server.repository import Repository
from affect_server.routing import Routing

LOCUSTFILE = Path(__file__).parents[1] / "loadtest" / "locustfile.py"


class Known(pb_grpc.AffectServiceServicer):
    """A reply takes 200 ms. A stream's first piece takes 100, and three more 60 each, with two tokens in each."""

    def __init__(self):
        self.arrivals, self.contexts, self.freeze, self.broken = [], set(), None, False

    def Generate(self, request, context):
        self.arrivals.append(now := time.monotonic())
        self.contexts.add(tuple(request.context))
        if self.freeze and self.freeze[0] <= now - self.arrivals[0] < self.freeze[1]:
            time.sleep(self.arrivals[0] + self.freeze[1] - now)
        time.sleep(0.2)
        return pb.GenerateResponse()

    def StreamGenerate(self, request, context):
        for delay_s in (0.1, 0.06, 0.06, 0.06):
            time.sleep(delay_s)
            yield pb.StreamGenerateResponse(text="ab", output_token_count=8)
            if self.broken:
                context.abort(grpc.StatusCode.UNAVAILABLE, "broken off")

    def Classify(self, request, context):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"retry in {time.time()} ms")


@pytest.fixture
def known():
    servicer, server = Known(), grpc.server(ThreadPoolExecutor(200))
    pb_grpc.add_AffectServiceServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(0)


@pytest.fixture
def locust(tmp_path):
    def run(address, *arguments):
        command = [sys.executable, "-m", "locust", "-f", LOCUSTFILE, "-H", address, "--headless", "-r", "100"]
        status = subprocess.run([*command, "--summary", tmp_path / "summary.json", *arguments], timeout=60).returncode
        summary = json.loads((tmp_path / "summary.json").read_text())
        assert status == bool(summary["missed"])
        return {row["row"]: row for row in summary["rows"]}, summary["missed"]

    return run


def report(folder):
    return list(csv.DictReader((folder / "report.csv").read_text().splitlines()))


@pytest.mark.parametrize("workers", [[], ["--processes=2"]], ids=["alone", "distributed"])
def test_known_delays_are_measured_apart_by_concurrent_users(known, locust, workers):
    limits = "--objectives", "first-token:p50=150", "Generate:p50=150", "Rewrite:p50=9"
    rows, missed = locust(
        known.address, "GenerateUser", "StreamGenerateUser", "-u60", "-t3", "--think-s=0", *workers, *limits
    )
    for row, ms in {"Generate": 200, "StreamGenerate": 280, "first-token": 100, "inter-token": 30}.items():
        assert 0.9 * ms <= rows[row]["p50_ms"] <= 1.3 * ms
    assert rows["Generate"]["count"] > 180  # one user at a time could make 15, and ten 150
    assert rows["Aggregated"]["count"] == rows["Generate"]["count"] + rows["StreamGenerate"]["count"]
    assert [line.split()[0] for line in missed] == ["Generate", "Rewrite"]


@pytest.mark.parametrize("workers", [[], ["--processes=2"]], ids=["alone", "distributed"])
def test_a_five_second_freeze_shows_in_the_percentiles_at_a_fixed_rate_even_at_the_end(known, locust, workers):
    known.freeze = 1, 6
    rows, _ = locust(known.address, "GenerateUser", "-u2", "-t4", "--user-rate=20", *workers)
    assert rows["Generate"]["count"] == len(known.arrivals) > 100
    assert 4400 < rows["Generate"]["p95_ms"] < 5800  # two users who waited would have had just two slow calls
    assert rows["Generate"]["p50_ms"] > 2000


def test_refusals_and_broken_streams_are_failures(known, locust):
    known.broken = True
    rows, missed = locust(known.address, "ClassifyUser", "StreamGenerateUser", "-u4", "-t1")
    assert all(rows[name]["failures"] == rows[name]["count"] for name in ("Classify", "StreamGenerate"))
    assert missed == ["100.00% of calls failed; the limit is 0.00%"]


@pytest.mark.parametrize("shape", ["ramp", "spike", "soak"])
def test_shapes(known, locust, shape):
    users = "-u10" if shape == "ramp" else "-u3"
    rows, _ = locust(known.address, "GenerateUser", users, "-t6", "--think-s=0", f"--shape={shape}")
    seconds = [sum(at <= each - known.arrivals[0] < at + 1 for each in known.arrivals) for at in range(5)]
    if shape == "soak":
        assert rows["first-tenth"]["count"] > 5 < rows["last-tenth"]["count"]
    else:
        assert max(seconds) > 2.5 * seconds[0]
        assert (seconds[-1] < 0.7 * max(seconds)) == (shape == "spike")


def test_the_callers_own_prompts_are_used(known, tmp_path):
    (tmp_path / "prompts.csv").write_bytes('\ufeffId;Context\r\n1;"Hi\nHello"\r\n2;Well?\r\n'.encode())
    flags = f"--prompts={tmp_path / 'prompts.csv'}", "--rpcs=Generate", "--rate=40", "--duration-s=1"
    assert main(["loadtest", f"--server={known.address}", f"--out={tmp_path}", *flags]) == 0
    assert known.contexts == {("Hi", "Hello"), ("Well?",)}


@pytest.mark.parametrize(("start", "limit"), [(2, 37), (100, 3), (2, 2)])
def test_a_sweep_closes_in_on_the_limit(start, limit):
    passed = {}
    while rate := next_rate(passed, start):
        passed[rate] = rate <= limit
    assert limit / 1.1 <= highest_passing(passed) <= limit


def test_a_sweep_that_never_passes_reports_each_rate_and_fails(known, tmp_path):
    flags = "--sweep", "--rate=0.8", "--objectives=p50=1", "--rpcs=Generate", "--duration-s=1"
    assert main(["loadtest", f"--server={known.address}", f"--out={tmp_path}", *flags]) == 1
    assert all(f"rate-{rate}/locust.html" in (tmp_path / "report.html").read_text() for rate in (0.8, 0.4))


def test_it_starts_the_service_and_swaps_under_the_whole_mix(settled, tmp_path):
    shutil.copytree(settled / "ecc_layer" / "1", Repository(settled).shelf_folder("ecc_layer", 2))
    flags = "--shape=swap", "--swap=ecc_layer=2", "--duration-s=6", "--think-s=0.3"
    assert main(["loadtest", f"--repository={settled}", f"--out={tmp_path}", *flags]) == 0
    assert {row["row"] for row in report(tmp_path)} >= {*typing.get_args(Rpc), "first-token", "publish", "rollback"}
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "swap" / "locust.html").exists()
    assert Routing.of(Repository(settled)).routes["eccrg"].serving["ecc_layer"] == 1
    assert (
        main(
            [
                "loadtest",
                f"--repository={settled}",
                f"--out={tmp_path}",
                "--shape=swap",
                "--swap=ecc_layer=1",
                "--duration-s=1",
            ]
        )
        == 1
    )
    assert "serves already" in (tmp_path / "report.html").read_text()


def test_tls_and_keys(settled, tmp_path):
    authority, key = trustme.CA(), "a-key-for-the-load-test"
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (tmp_path / "keys").write_text(key)
    secure = f"--tls-cert={tmp_path / 'pem'}", f"--tls-key={tmp_path / 'pem'}", f"--api-key-file={tmp_path / 'keys'}"
    with local_service(settled, "--flows=generate", *secure) as service:
        flags = f"--server={service.address}", f"--ca={tmp_path / 'ca'}", "--rpcs=Generate", "--duration-s=1"
        assert main(["loadtest", *flags, f"--api-key={key}", f"--out={tmp_path / 'out'}"]) == 0
    assert not [path for path in (tmp_path / "out").rglob("*.*") if key in path.read_text()]


@pytest.mark.parametrize(
    ("flag", "cause"), [("--objectives=fast", "an objective is"), ("--shape=swap", "go together"), ("--sweep", "needs")]
)
def test_bad_settings_are_named(capsys, flag, cause):
    assert main(["loadtest", flag]) == 1
    assert cause in capsys.readouterr().err
