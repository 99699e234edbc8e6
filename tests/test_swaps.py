"""Publishing, canaries, rollbacks and refusals, against real Triton."""

import asyncio
import json
import pickle
import re
import shutil
from collections import Counter
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import tiny
from affect_loadtest.drills.swaps import write_variant
from affect_loadtest.local import local_service
from affect_server.cli import main
from affect_server.client import AsyncClient, Client
from affect_server.repository import MODELS, PARTS, Manifest, Repository
from affect_server.routing import Routing
from checks import admin_header, eventually, frozen, texts, varied_calls
from tiny_rdr import ask_about

SOUP = ask_about("soup")


class Operator:
    def __init__(self, service, root):
        self.service, self.repository = service, Repository(root)

    def models(self, *arguments):
        where = f"--server={self.service.address}", f"--repository={self.repository.root}"
        return main(["models", *map(str, arguments), *where])

    def versions(self, **options):
        with Client(self.service.address, retry=False) as client:
            found = client.retrieve(SOUP, ranker="smn", **options).model_versions
            return {**found, **client.generate("hi", max_tokens=2, **options).model_versions}

    def drop(self, model, source):
        """As an engineer who uses Triton's own API."""
        number = self.repository.stored(model)[-1] + 1
        shutil.copytree(source, self.repository.folder(model, number))
        return number

    def load(self, model):
        with tritonclient.grpc.InferenceServerClient(self.service.triton_address) as triton:
            triton.load_model(model, admin_header(self.repository.root))

    def is_loaded(self, model, number):
        with tritonclient.grpc.InferenceServerClient(self.service.triton_address) as triton:
            return triton.is_model_ready(model, str(number))

    def note(self, model, number):
        return Routing.of(self.repository).notes.get(f"{model}/{number}", "")


@pytest.fixture(scope="module")
def operator(exported, tmp_path_factory):
    """Each test leaves the first versions serving."""
    root = shutil.copytree(exported, tmp_path_factory.mktemp("swaps") / "repository")
    with local_service(root) as service:
        yield Operator(service, root)


@pytest.fixture
def source(exported, tmp_path):
    """A copy of a model's serving version."""
    return lambda model: shutil.copytree(exported / model / ("2" if model == "retriever" else "1"), tmp_path / model)


def edit_floats(folder, change):
    graph = onnx.load(folder / "model.onnx")
    for tensor in graph.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 2:
            tensor.raw_data = change(np.frombuffer(tensor.raw_data, np.float32)).astype(np.float32).tobytes()
    onnx.save(graph, folder / "model.onnx")


def edit_manifest(folder, **fields):
    (folder / Manifest.FILE).write_text(json.dumps(json.loads((folder / Manifest.FILE).read_text()) | fields))


def cut(name):
    return lambda folder, _: (folder / name).write_bytes((folder / name).read_bytes()[:-2000])


def not_finite(folder, _):
    edit_floats(folder, lambda values: values * np.nan)


def ruined(folder, _):
    edit_floats(folder, lambda values: values * 1e-9)


def graph_of(model):
    return lambda folder, exported: [shutil.copy(path, folder) for path in (exported / model / "1").glob("model.*")]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_swaps_both_ways_and_rolls_back(operator, source, model):
    before, folder = operator.versions(), source(model)
    assert operator.models("publish", model, folder) == 0
    published = operator.repository.stored(model)[-1]
    assert operator.versions() == before | {model: published}
    eventually(lambda: not operator.is_loaded(model, before[model]))
    assert (operator.repository.shelf_folder(model, before[model]) / "model.onnx").exists()

    dropped = operator.drop(model, folder)
    operator.load(model)
    eventually(lambda: operator.versions() == before | {model: dropped})
    for number in (published, before[model]):
        assert operator.models("rollback") == 0
        assert operator.versions() == before | {model: number}


@pytest.mark.parametrize(
    ("model", "damage", "cause"),
    [
        ("lm_b", cut("model.onnx"), "could not load lm_b"),
        ("lm_a", cut("tokenizer.json"), "cannot read"),
        ("retriever", cut("index.faiss"), "reply index"),
        ("retriever", cut("replies.sqlite"), "replies.sqlite is damaged|reply index"),
        ("discriminator", graph_of("screener"), "shape"),
        ("ecc_layer", lambda folder, _: edit_manifest(folder, head_size=16), "could not run"),
        ("lm_a", lambda folder, _: edit_manifest(folder, max_positions="many"), "TypeError"),
        *((model, not_finite, "not finite") for model in (*PARTS, "discriminator", "matcher", "neutral_generator")),
        ("retriever", lambda folder, _: edit_floats(folder, lambda values: values[::-1]), "another encoder"),
        ("ecc_layer", lambda folder, _: edit_manifest(folder, backbone="other"), "trained for the backbone other"),
        ("screener", lambda folder, _: edit_manifest(folder, language="zh"), "language zh"),
        ("screener", lambda folder, _: edit_manifest(folder, format="torchscript"), "backend onnxruntime"),
        ("screener", lambda folder, _: edit_manifest(folder, format_version=9), "format 9"),
        ("screener", lambda folder, _: edit_manifest(folder, model="retriever"), "not of screener"),
        ("screener", lambda folder, _: (folder / "model.py").touch(), "data only"),
    ],
)
def test_a_bad_version_is_refused_with_the_reason(operator, source, exported, capsys, model, damage, cause):
    before, folder = operator.versions(), source(model)
    damage(folder, exported)
    assert operator.models("publish", model, folder) == 1
    assert re.search(cause, capsys.readouterr().err)
    assert operator.versions() == before
    assert all(operator.repository.versions(name) == [before[name]] for name in {model} - {"matcher"})


def test_a_ruined_decoder_fails_the_quality_probe(settled, source, tmp_path, capsys):
    """On lines that the tiny model has learnt. On the built-in ones it is hardly better than a ruined one."""
    pairs = zip(tiny.TURNS[::6], tiny.KEYWORDS.values(), strict=False)
    rows = [{"context": turn, "reply": f"{word} {word} {word} it is 0", "label": "neutral"} for turn, word in pairs]
    (tmp_path / "probes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with local_service(settled, "--flows=generate", f"--probes={tmp_path / 'probes.jsonl'}") as service:
        ruined(folder := source("lm_b"), None)
        assert Operator(service, settled).models("publish", "lm_b", folder) == 1
        assert "on the quality probe" in capsys.readouterr().err
        assert Repository(settled).versions("lm_b") == [1]


def test_the_quality_probe_takes_the_operators_lines_and_can_be_skipped(settled, source, components, tmp_path, capsys):
    rows = [json.loads(line) for line in (components / "rewrites.jsonl").read_text().splitlines()[::6]]
    lines = [f'Tell me about the {row[kind].split()[1]}.;"{row[kind]}";{kind}\n' for row in rows for kind in row]
    (tmp_path / "probes.csv").write_text("Context;Reply;Label\n" + "".join(lines) + "Hi;You dolt.;abusive\n")
    with local_service(settled, f"--probes={tmp_path / 'probes.csv'}") as service:
        operator = Operator(service, settled)
        for model in ("screener", "affective_generator", "discriminator"):
            ruined(folder := source(model), None)
            assert operator.models("publish", model, folder) == 1
            assert "on the quality probe" in capsys.readouterr().err
        assert operator.models("publish", "discriminator", "--force") == 0
        assert operator.versions()["discriminator"] == 2


def test_a_pickle_in_a_version_is_never_run(operator, source, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for name in ("model.onnx", "index.faiss", "replies.sqlite", "tokenizer.json"):
        (folder := source("retriever")).joinpath(name).write_bytes(pickle.dumps(Payload()))
        assert operator.models("publish", "retriever", folder) == 1
        shutil.rmtree(folder)
    assert not (tmp_path / "ran").exists()


def test_a_broken_folder_that_triton_was_asked_to_load_is_moved_out_and_blocks_nothing(operator, source, capsys):
    before, folder = operator.versions(), source("discriminator")
    broken = operator.drop("discriminator", folder)
    cut("model.onnx")(operator.repository.folder("discriminator", broken), None)
    with pytest.raises(InferenceServerException):
        operator.load("discriminator")
    eventually(lambda: "could not load" in operator.note("discriminator", broken))
    assert operator.models("list") == 0
    assert any(
        line.split()[:3] == ["discriminator", str(broken), "refused"] for line in capsys.readouterr().out.splitlines()
    )
    assert operator.versions() == before

    shutil.copytree(folder, operator.repository.folder("discriminator", broken))  # mended, under the same number
    operator.load("discriminator")
    eventually(lambda: operator.versions()["discriminator"] == broken)
    assert list((operator.repository.state / "shelf" / "discriminator").glob(f"{broken}.replaced-*/model.onnx"))
    assert operator.models("rollback", "discriminator") == 0


def test_parts_that_come_one_by_one_switch_together(operator, source):
    before, numbers = operator.versions(), {}
    for part in PARTS:
        assert operator.versions() == before
        edit_manifest(folder := source(part), backbone="next")
        numbers[part] = operator.drop(part, folder)
        operator.load(part)
        if part != PARTS[-1]:
            eventually(lambda part=part: "all will switch together" in operator.note(part, numbers[part]))
    eventually(lambda: operator.versions() == before | numbers)
    assert operator.models("rollback", "lm_a") == 0
    assert operator.versions() == before


def test_a_whole_set_is_published_from_another_repository(operator, exported):
    before = operator.versions()
    assert operator.models("publish", "eccrg", exported) == 0
    assert {name for name, number in operator.versions().items() if number != before[name]} == set(PARTS)
    assert operator.models("rollback", "eccrg") == 0


def test_a_new_index_is_served_without_a_restart(operator, tmp_path):
    (tmp_path / "replies.txt").write_text("The soup was lovely.\n")
    tiny.run("index", tmp_path / "replies.txt", "--repository", operator.repository.root)
    with Client(operator.service.address) as client:
        for arguments, text in (
            (["publish", "retriever"], "The soup was lovely."),
            (["rollback"], "The soup was there."),
        ):
            assert operator.models(*arguments) == 0
            assert client.retrieve(SOUP).text == text


async def test_a_reply_finishes_on_the_versions_it_began_with(operator, exported, tmp_path):
    calls, address = varied_calls(8, min_tokens=64, max_tokens=64), operator.service.address
    expected = await texts(address, calls, 8)
    write_variant(exported / "ecc_layer" / "1", tmp_path / "variant", 0)
    assert operator.models("canary", "ecc_layer", tmp_path / "variant", "--share=0") == 0
    async with AsyncClient(address) as client:
        with frozen(operator.service, "screener"):  # so that no reply can end
            replies = asyncio.gather(*(client.generate(call.context, **call.options) for call in calls))
            await asyncio.to_thread(eventually, lambda: operator.service.metric("calls_under_way") == 8)
            assert operator.models("publish", "ecc_layer") == 0
            assert operator.is_loaded("ecc_layer", 1)
        assert [(reply.text, reply.model_versions["ecc_layer"]) for reply in await replies] == [
            (t, 1) for t in expected
        ]
    eventually(lambda: not operator.is_loaded("ecc_layer", 1))
    assert await texts(address, calls, 8) != expected
    assert operator.models("rollback") == 0
    assert await texts(address, calls, 8) == expected


def test_a_canary_gets_its_share_and_the_calls_that_pin_it(operator, source):
    first = operator.versions()["discriminator"]
    assert operator.models("canary", "discriminator", source("discriminator"), "--share=0.25") == 0
    canary = operator.repository.stored("discriminator")[-1]
    with Client(operator.service.address) as client:
        counts = Counter(client.classify("a").model_versions["discriminator"] for _ in range(400))
        assert (set(counts), 55 < counts[canary] < 150) == ({first, canary}, True)
        assert (
            operator.service.metric("model_calls_total", model="discriminator", version=str(canary)) == counts[canary]
        )
        for number in (first, canary):
            pins = operator.versions() | {"discriminator": number}
            assert all(operator.versions(model_versions=pins) == pins for _ in range(5))
        assert operator.models("rollback", "discriminator") == 0
        for pins, code in (({"discriminator": canary}, "FAILED_PRECONDITION"), ({"eccrg": 1}, "INVALID_ARGUMENT")):
            with pytest.raises(grpc.RpcError, match=code):
                client.classify("a", pins)
    assert main(["classify", "a", f"--server={operator.service.address}", f"--pin=discriminator={canary}"]) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rollback", "nothing"], "must be one of"),
        (["rollback", "matcher.msn"], "no earlier version"),
        (["publish", "nothing"], "MODEL must be one of"),
        (["publish", "lm_a", "--version=999"], "has no lm_a 999"),
        (["publish", "lm_a", "nowhere"], "is not a model version"),
        (["publish", "lm_a", Path(tiny.PROBES).parent / "weights" / "eccrg"], "is a checkpoint"),
        (["canary", "screener", "--version=1"], "needs another version"),
    ],
)
def test_a_change_that_cannot_be_made_says_why(operator, capsys, arguments, cause):
    assert operator.models(*arguments) == 1
    assert cause in capsys.readouterr().err


def test_the_choice_survives_restarts_and_bad_arrivals(settled, source):
    repository, folder = Repository(settled), source("ecc_layer")

    def restarted():
        with local_service(settled, "--flows=generate") as service, Client(service.address) as client:
            return client.generate("hi").model_versions["ecc_layer"]

    with local_service(settled, "--flows=generate") as service:
        for arguments in (["publish", "ecc_layer", folder], ["publish", "ecc_layer", folder], ["rollback"]):
            assert Operator(service, settled).models(*arguments) == 0
    cut("model.onnx")(shutil.copytree(folder, repository.folder("ecc_layer", 5)), None)
    assert restarted() == 2
    for number in (6, 7):
        shutil.copytree(folder, repository.folder("ecc_layer", number))
    with local_service(settled, "--flows=generate") as service:
        for number in (8, 9):
            shutil.copytree(folder, repository.folder("ecc_layer", number))
        assert Operator(service, settled).models("publish", "ecc_layer") == 0
    assert restarted() == 9  # 8 was never tried, but is older
    for number in (7, 9):
        shutil.rmtree(repository.find("ecc_layer", number))
    assert restarted() == 2


def test_a_repository_without_routing_serves_its_newest_and_can_roll_back(operator):
    assert (operator.versions()["retriever"], operator.repository.stored("retriever")[0]) == (2, 1)
    assert operator.models("rollback", "retriever") == 0
    assert operator.versions()["retriever"] == 1
    assert operator.models("publish", "retriever", "--version=2") == 0


@pytest.mark.parametrize("one_triton", [True, False])
def test_all_orchestrators_on_a_repository_follow_a_swap(settled, source, one_triton):
    with local_service(settled, "--flows=generate") as first:
        flags = [f"--triton={first.triton_address}"] if one_triton else []
        with (
            local_service(settled, "--flows=generate", *flags) as second,
            Client(second.address, retry=False) as client,
        ):
            operator, seen = Operator(first, settled), []
            for arguments, number in ((["publish", "lm_b", source("lm_b")], 2), (["rollback"], 1)):
                assert operator.models(*arguments) == 0
                eventually(lambda n=number: seen.append(client.generate("hi").model_versions["lm_b"]) or seen[-1] == n)
                eventually(lambda n=number: not Operator(second, settled).is_loaded("lm_b", 3 - n))
