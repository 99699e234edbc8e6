import gzip

import openpyxl
import pytest

from affect_server.errors import AffectError
from affect_training.corpora import clipped, half_of, read_candidates, read_dialogues, read_goemotions
from affect_training.rdr.labels import read_labelled

FORMS = {
    "a.jsonl": '{"utterances": ["Hi,  you", " ", "Café?"]}\n\n{"utterances": ["alone"]}\n',
    "a.json": '{"t1": {"content": [{"message": "Hi, you"}, {"message": "Café?"}]}}',
    "a.csv": 'x,Best Generated Conversation\n1,"User 1: Hi, you\nUser 2: I am [name]\nUser 2: Café?"\n',
    "b.csv": 'x;best generated conversation\n1;"User 1: Hi, you\nUser 2: Café?"\n',
    "turns.csv": "Text;Turn;Dialogue ID\nCafé?;10;x\nalone;1;y\nHi, you;9;x\n",
    "pairs.tsv": "prompt\treply\nHi, you\tCafé?\n",
    "rows.jsonl": '{"context": ["Hi, you"], "reply": "Café?"}\n',
    "a.txt": "Hi, you\tCafé?\n\nalone\n",
    "douban.txt": "1\tHi, you\tCafé?\n0\tHi, you\tWrong\n",
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("saved", ["plain", "windows", "gzip"])
def test_every_form_gives_the_same_dialogue(tmp_path, name, saved):
    data = ("\ufeff" + FORMS[name].replace("\n", "\r\n") if saved == "windows" else FORMS[name]).encode()
    path = tmp_path / (f"{name}.gz" if saved == "gzip" else name)
    path.write_bytes(gzip.compress(data) if saved == "gzip" else data)
    assert read_dialogues(path) == [("Hi, you", "Café?")]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b'{"utterances": ["a", "b"]}\n{oops', "line 2 is not JSON"),
        ("a.jsonl", b'{"utterances": "ab"}', 'line 1 needs "utterances"'),
        ("a.jsonl", b"caf\xe9", "not UTF-8"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", b'{"utterances": ["a", "b"], "emotions": ["joy"]}', "a string or null for each utterance"),
        ("a.txt", b"Title\n1\ta\tb\n0\ta\tc\n", "line 1 must open with 1 or 0"),
        ("a.txt", b"one turn\n", "no dialogue of two"),
        ("a.jsonl.gz", b"plain", "cannot read"),
        ("a.json", b"[]", "Topical-Chat"),
        ("a.csv", b"a,b\n1,2", "a column named text"),
        ("a.docx", b"", "must end in"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(AffectError, match=cause):
        read_dialogues(tmp_path / name)


def test_sentimental_doubans_workbook_is_read_as_published(tmp_path):
    book = openpyxl.Workbook()
    texts = ["今天 天气 真 好", "是 吗 ok 吧", "我 讨厌 new york", "不 知道"]
    for row in [["id", "d_id", "u_id", "label", "text"], *([at, 78, at, at, text] for at, text in enumerate(texts))]:
        book.active.append(row)
    book.save(path := tmp_path / "douban.xlsx")
    assert read_dialogues(path) == [("今天天气真好", "是吗ok吧", "我讨厌new york", "不知道")]
    assert [polarity.name for _, polarity in read_labelled(path)] == ["POSITIVE", "NEUTRAL", "NEGATIVE"]


def test_other_numeric_labels_are_not_guessed_and_a_writers_own_spaces_stay(tmp_path):
    (path := tmp_path / "own.csv").write_text("context,text,label\n今天天气真好 我们出去走走,好的没有问题,0\n", "utf-8")
    assert read_dialogues(path) == [("今天天气真好 我们出去走走", "好的没有问题")]
    with pytest.raises(AffectError, match="line 2 needs a polarity"):
        read_labelled(path)


def test_candidates_are_grouped_and_a_context_with_no_right_one_is_left_out(tmp_path):
    (path := tmp_path / "test.txt").write_text("0\ta\tb\tx\n1\ta\tb\ty\n0\tc\tx\n0\tc\ty\n")
    assert read_candidates(path) == [(("a", "b"), {"x": False, "y": True})]


def test_only_a_very_long_text_is_clipped():
    assert clipped("Some words, " * 50 + "end") == "Some words, " * 50 + "end"
    assert clipped("好" * 999) == "好" * 240


def test_goemotions_rows_and_errors(tmp_path):
    path = tmp_path / "train.tsv"
    path.write_text("Nice!\t0,17\tid\r\n\r\n")
    assert read_goemotions(path, 28) == [("Nice!", [0, 17])]
    path.write_text("Nice!\t0\tid\nOops\t28\tid\n")
    with pytest.raises(AffectError, match="line 2"):
        read_goemotions(path, 28)


def test_the_halves_share_no_dialogue_and_ignore_order():
    dialogues = [(str(number), "reply") for number in range(100)]
    tune, report = half_of(dialogues, "tune"), half_of(dialogues[::-1], "report")
    assert sorted(tune + report) == sorted(dialogues)
    assert 30 < len(tune) < 70
