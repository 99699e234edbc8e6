import json
import shutil

import numpy as np
import pytest
import sacrebleu
from sklearn.metrics import average_precision_score, f1_score

import tiny
from affect_loadtest.local import local_service
from affect_server.cli import main
from affect_server.client import Client
from affect_training.evaluation import figures
from affect_training.evaluation.figures import Better, Scored, mean
from affect_training.evaluation.generation import distinct, loops, spare_words
from affect_training.evaluation.report import Report
from affect_training.evaluation.retrieval import ranking_scores
from tiny_rdr import REWRITES

NO_JUDGES = "--polarity-judge=", "--relevance-judge=", "--fluency-judge="


def evaluate(capsys, *flags):
    capsys.readouterr()
    tiny.run("evaluate", *NO_JUDGES, *flags)
    return json.loads(capsys.readouterr().out)


def test_an_interval_is_the_textbooks_and_a_paired_change_is_narrower():
    hits = np.arange(700) < 350
    assert mean(hits).interval() == pytest.approx([0.463, 0.537], abs=0.005)
    low, high = mean(np.arange(700) < 364).minus(mean(hits)).interval()
    assert 0.005 < low < 0.02 < high < 0.035


def test_the_measures_agree_with_their_libraries():
    truth, guesses = np.random.default_rng(0).choice(list("abc"), (2, 200)).tolist()
    assert figures.macro_f1(truth, guesses, [4] * 50).value == pytest.approx(f1_score(truth, guesses, average="macro"))
    texts, references = tiny.TURNS[:40], [[turn.upper() + " more", "other words"] for turn in tiny.TURNS[:40]]
    expected = sacrebleu.corpus_bleu(texts, list(zip(*references, strict=True)), lowercase=True).score
    assert figures.bleu_of(figures.bleu_counts(texts, references).sum(0)) == pytest.approx(expected)
    right = [False, True, False, False, True, False, True]
    rest = {"mrr": 1 / 2, "p@1": 0, "r@1": 0, "r@2": 1 / 3, "r@5": 2 / 3}
    assert ranking_scores(right) == pytest.approx({"map": average_precision_score(right, -np.arange(7))} | rest)
    assert distinct(["a b a", "A b c"], 2).value == 3 / 4


def test_a_phrase_counts_only_as_whole_words():
    replies = "I saw A red car!", "A red car!", "I saw a red carpet"
    assert [spare_words("a red car", reply) for reply in replies] == [2, 0, None]


def test_a_loop_needs_three_rounds():
    assert loops("lol lol lol lol lol")
    assert not loops("I like it, I like it a lot")


def test_a_gate_objects_to_real_losses_alone():
    def result(seed, shift):
        draws = np.random.default_rng(seed).random((20, 400))
        noise = {str(at): mean(row < 0.5) for at, row in enumerate(draws[3:])}
        moved = {better.name: mean(row < 0.5 + shift, better) for better, row in zip(Better, draws, strict=False)}
        return {"test": Scored(noise | moved)}

    assert Report(result(1, 0), result(0, 0)).worse() == []
    assert [text.split()[1] for text in Report(result(1, -0.3), result(0, 0)).worse()] == ["HIGHER,"]
    assert [text.split()[1] for text in Report(result(1, 0.3), result(0, 0)).worse()] == ["LOWER,"]


def test_replies_stay_text_in_the_page():
    page = Report({"test": Scored({}, [{"context": ["<b>", "&"], "reply": "<script>"}])}, {}).page()
    assert "<td>&lt;b&gt;<br>&amp;<td>&lt;script&gt;" in page


def test_the_ecc_layer_beats_the_dialogue_model_alone(service, inputs, labeller, tmp_path, capsys):
    data = "--data", inputs / "dialogues.jsonl", "--judge", labeller, "--server", service.address, "--count", 70
    judges = "--relevance-judge", inputs / "bert", "--fluency-judge", inputs / "gpt2"
    outputs = "--out", tmp_path / "replies.jsonl", "--report", tmp_path
    report = evaluate(capsys, *data, *judges, *outputs, "--baseline-control-strength", 0)
    rows = [json.loads(line) for line in (tmp_path / "replies.jsonl").read_text().splitlines()]
    emotion, confusion = report["generate"]["emotion"], report["generate"]["confusion"]
    assert emotion["value"] == round(sum(row["judged"] == row["emotion"] for row in rows[:70]) / 70, 4)
    assert emotion["value"] == round(sum(confusion[name][name] for name in confusion) / 70, 4)
    assert emotion["change"]["interval"][0] > 0.1
    assert report["generate"]["perplexity"]["value"] > 1 > abs(report["generate"]["relevance_share"]["value"] - 1)
    assert [len(row["content"].split()) for row in rows[70:]] == [3] * 140
    assert report["phrase"]["required.appears"]["value"] >= report["phrase"]["asked.appears"]["value"]
    assert json.loads((tmp_path / "report.json").read_text()) == report
    assert "baseline&#x27;s reply" in (tmp_path / "report.html").read_text()


def test_the_papers_protocol_and_emotions_that_go_against(service, inputs, labeller, tmp_path, capsys, monkeypatch):
    def by_length(_, texts):
        return [("positive", "negative")[len(text) % 2] for text in texts]

    monkeypatch.setattr("affect_training.evaluation.judges.Judges.polarities_of", by_length)
    data = "--data", inputs / "dialogues.jsonl", "--judge", labeller, "--server", service.address, "--count", 20
    flags = "--tests", "against", "paper", "--polarity-judge=mock", "--out", tmp_path / "rows.jsonl"
    report = evaluate(capsys, *data, *flags)
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    for row in rows[:20]:
        assert len(row["content"] or row["context"][-1]) % 2 == (row["emotion"] not in ("caring", "sadness"))
    assert [report["against"][f"{kind}.emotion"]["count"] for kind in ("context", "content")] == [10, 10]
    assert all(row["content"] == row["true_reply"] for row in rows[20:])
    assert 0 <= report["paper"]["bleu_4"]["value"] <= report["paper"]["bleu_2"]["value"] <= 100


def test_the_retrieval_flow_is_scored(service, components, labeller, tmp_path, capsys):
    labels, references = tmp_path / "labels.csv", tmp_path / "references.csv"
    labels.write_text("text,polarity\n" + "".join(f"{text},{name}\n" for row in REWRITES for name, text in row.items()))
    pairs = "".join(f"{row['negative']},positive,{row['positive']}\n" for row in REWRITES[:8])
    references.write_text("text,target,reference1\n" + pairs)
    data = "--data", components / "dialogues.jsonl", "--labels", labels, "--references", references, "--count", 20
    tests = "--tests", "classify", "rank", "rewrite", "transfer", "strategies"
    judge = "--polarity-judge", labeller
    report = evaluate(capsys, *tests, *data, *judge, "--server", service.address)
    values = {f"{test} {name}": each.get("value") for test, own in report.items() for name, each in own.items()}
    assert values["classify labels.csv.macro_f1"] == 1
    assert min(values[f"rank {name}.mrr"] for name in ("encoder", "smn", "msn", "bm25")) > 0.4  # chance is 0.29
    assert values["rewrite opposite.words_kept_when_satisfied"] > 0.7
    assert values["rewrite opposite.polarity"] == values["transfer geometric_mean"] == 0  # this judge knows no polarity
    assert values["transfer bleu"] > 30
    assert [values[f"strategies {name}.satisfied"] for name in ("rewrite", "rerank", "base")] == [1, 0, 0]


@pytest.fixture(scope="module")
def weak(components, tmp_path_factory):
    """A discriminator that has hardly been trained."""
    folder = tmp_path_factory.mktemp("weak")
    flags = "--base-model", components / "roberta", "--rewrites", components / "rewrites.jsonl", "--steps", 1
    tiny.run("train", "discriminator", *flags, "--out", folder / "run")
    rows = "".join(f"{text},{name}\n" for row in REWRITES for name, text in row.items())
    (folder / "labels.csv").write_text("text,polarity\n" + rows)
    return folder


def test_a_checkpoint_is_scored_beside_a_service(weak, exported, service, capsys):
    sides = "--repository", exported, "--checkpoint", weak / "run", "--baseline-server", service.address
    report = evaluate(capsys, "--tests", "classify", "--labels", weak / "labels.csv", *sides)
    f1 = report["classify"]["labels.csv.macro_f1"]
    assert f1["value"] < 0.7 < f1["baseline"]["value"]
    assert not (exported / "discriminator" / "2").exists()


def test_publishs_gate_keeps_out_a_worse_version_alone(weak, settled, tmp_path, capsys):
    tiny.run("export", "--checkpoint", weak / "run", "--repository", tmp_path)
    shutil.copytree(settled / "discriminator" / "1", tmp_path / "same")
    with local_service(settled, "--flows=retrieve") as service, Client(service.address) as client:
        gate = f"--gate=--tests classify --labels {weak / 'labels.csv'}"
        flags = "--force", gate, f"--server={service.address}", f"--repository={settled}"
        assert main(["models", "publish", "retriever", *flags]) == 1
        assert "--tests that use retriever" in capsys.readouterr().err
        assert main(["models", "publish", "discriminator", str(tmp_path), *flags]) == 1
        assert "worse than the baseline: classify labels.csv.macro_f1" in capsys.readouterr().err
        assert client.classify("a").model_versions == {"discriminator": 1}
        tiny.run("models", "publish", "discriminator", tmp_path / "same", *flags)
        assert client.classify("a").model_versions == {"discriminator": 3}
