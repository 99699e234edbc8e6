import gzip

import pytest

from affect_server.errors import AffectError
from affect_training.corpora import half_of, read_dialogues, read_goemotions

FORMS = {
    "a.jsonl": '{"utterances": ["Hi,  you", " ", "Café?"]}\n\n{"utterances": ["alone"]}\n',
    "a.json": '{"t1": {"content": [{"message": "Hi, you"}, {"message": "Café?"}]}}',
    "a.csv": 'x,Best Generated Conversation\n1,"User 1: Hi, you\nUser 2: I am [name]\nUser 2: Café?"\n',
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
        ("a.jsonl", b"", "no dialogue"),
        ("a.jsonl.gz", b"plain", "cannot read"),
        ("a.json", b"[]", "Topical-Chat"),
        ("a.csv", b"a,b\n1,2", "Best Generated Conversation"),
        ("a.docx", b"", "must end in"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(AffectError, match=cause):
        read_dialogues(tmp_path / name)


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
