import contextlib
import sqlite3

import numpy as np
import pytest

import tiny
from affect_server.backend.stateless import StatelessModel
from affect_server.cli import main
from affect_server.errors import AffectError
from affect_server.rdr import bank, indexing
from affect_server.rdr.inputs import InputEncoder, padded
from affect_server.rdr.polarity import Polarity
from affect_server.repository import Repository, StatelessManifest
from affect_server.tokenizer import read_tokenizer


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_version_stores_ids_polarities_and_their_classifier(repository, tmp_path, capsys):
    path = tmp_path / "antworten.csv"
    path.write_text("Nr;Antwort\n1;The soup was great.\n2;The soup was awful.\n3;The  soup was great.\n")
    tiny.run("index", path, "--repository", repository, "--reply-column", "antwort", "--id-column", "nr")
    assert "duplicates dropped: 1" in capsys.readouterr().out
    folder = repository / "retriever" / "3"
    with contextlib.closing(sqlite3.connect(folder / bank.REPLIES)) as store:
        assert store.execute("SELECT id, polarity FROM replies").fetchall() == [("1", 0), ("2", 2)]
    fingerprint = StatelessManifest.load(repository / "discriminator" / "1").fingerprint
    assert bank.BankManifest.load(folder) == bank.BankManifest(2, 1, fingerprint)
    anywhere = np.ones(32, np.float32)
    found = bank.Bank(folder).search(anywhere, 10, fingerprint)
    assert {each.polarity for each in found} == {Polarity.POSITIVE, Polarity.NEGATIVE}
    assert [each.polarity for each in bank.Bank(folder).search(anywhere, 10, "a newer one")] == [None, None]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chats.jsonl", '{"utterances": ["Hi", " ", "Hello", "Well?"]}\n{"utterances": ["Bye"]}\n'),
        ("chats.txt", "Hi\tHello\nHi\tHello\tWell?\nBye\n"),
        ("douban.txt", "1\tHi\tHello\tWell?\n0\tHi\tHello\tWrong\n1\tBye\n"),
    ],
)
def test_dialogues_give_their_replies_with_contexts(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    entries, _ = indexing.read_replies(path)
    assert [(each.context, each.text) for each in entries] == [("Hi", "Hello"), ("Hi\nHello", "Well?"), ("", "Bye")]
    assert all(place.startswith(f"{path}, line ") for place in entries.values())


def test_a_stray_tab_stays_in_its_reply(tmp_path):
    (path := tmp_path / "replies.txt").write_text("Yes,\tI do.\nNo.\n")
    assert [each.text for each in indexing.read_replies(path)[0]] == ["Yes,\tI do.", "No."]


def test_a_failed_run_leaves_the_old_index_whole(repository, tmp_path, capsys, monkeypatch):
    before, path = files(repository / "retriever"), tmp_path / "replies.txt"
    path.write_text("fine\n" + "long " * 300)
    assert main(["index", str(path), f"--repository={repository}"]) == 1
    assert "line 2: the reply must be at most 256 tokens" in capsys.readouterr().err

    def full_disk(*_):
        raise OSError("no space left")

    path.write_text("fine\n")
    monkeypatch.setattr(bank.BankManifest, "save", full_disk)
    assert main(["index", str(path), f"--repository={repository}"]) == 1
    assert files(repository / "retriever") == before
    assert not (Repository(repository).state / "staging").exists()


def test_a_stored_context_draws_its_reply_and_a_reply_comes_back_once(repository, tmp_path):
    path = tmp_path / "pairs.tsv"
    rows = [("soup", "Ask the cook."), ("train", "Ask the guard."), ("hotel", "Ask the guard.")]
    crowd = "".join(f"Tell me about the soup. {at}\tAsk the cook.\n" for at in range(200))
    path.write_text(
        "context\treply\n" + crowd + "".join(f"Tell me about the {thing}.\t{reply}\n" for thing, reply in rows)
    )
    tiny.run("index", path, "--repository", repository)
    folder = repository / "retriever" / "3"
    model, inputs = StatelessModel(folder), InputEncoder(read_tokenizer(folder))
    for thing, reply in rows:
        [vector] = model.run(padded([inputs.dialogue_row(inputs.encode([f"Tell me about the {thing}."]))]))
        found = bank.Bank(folder).search(vector, 10, "")
        assert (found[0].text, len(found)) == (reply, 2)


def test_a_clustered_index_finds_what_an_exact_one_does(monkeypatch):
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(60, 32))[rng.integers(60, size=8000)] + 0.5 * rng.normal(size=(8000, 32))).astype("f")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    exact = bank.build_index(vectors)
    monkeypatch.setattr(bank, "EXACT_UP_TO", 100)
    clustered = bank.build_index(vectors)
    assert clustered.nprobe < clustered.nlist / 5
    pairs = zip(*(index.search(vectors[:100], 10)[1] for index in (exact, clustered)), strict=True)
    assert np.mean([len(set(a) & set(b)) for a, b in pairs]) > 9.5


@pytest.mark.parametrize("name", [bank.VECTORS, bank.REPLIES, bank.BankManifest.FILE])
def test_a_damaged_index_is_refused(repository, name):
    (repository / "retriever" / "2" / name).write_bytes(b"cut")
    with pytest.raises(AffectError, match="reply index"):
        bank.Bank(repository / "retriever" / "2")


def test_a_clustered_index_gives_back_a_row_with_its_vector_for_the_trial(monkeypatch, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(2000, 8)).astype("f")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    monkeypatch.setattr(bank, "EXACT_UP_TO", 100)
    entries = [bank.Entry(str(at)) for at in range(2000)]
    bank.write_bank(tmp_path, entries, vectors, [0] * 2000, bank.BankManifest(2000, 1, ""))
    entry, vector = bank.Bank(tmp_path).any_row()
    assert vector @ vectors[int(entry.text)] > 0.99


def test_chinese_that_a_program_has_spaced_out_is_joined_again(tmp_path):
    for given, expected in {
        "我 今天 很 高兴 ok": "我今天很高兴ok",
        "我 今 年 才 刚 刚 2 4 岁 了 啊 呀 … …": "我今年才刚刚24岁了啊呀……",
    }.items():
        (tmp_path / "replies.txt").write_text(given, encoding="utf-8")
        assert [entry.text for entry in indexing.read_replies(tmp_path / "replies.txt")[0]] == [expected]
