import gzip
import json

import openpyxl
import pytest

from affect_server.errors import AffectError
from affect_server.rdr.bank import Entry
from affect_server.rdr.indexing import read_replies

ENTRIES = [
    Entry("Yes, it's a café; go!", "7", "Is it open?"),
    Entry('He said "no".', "8", "Hi\nWell?"),
    Entry("好的", "9"),
]
CSV = 'id,context,reply\n7,Is it open?,"Yes, it\'s a café; go!"\n8,"Hi\nWell?","He said ""no""."\n9,,好的\n'
SEMICOLONS = 'ID;Context;Reply\n7;Is it open?;"Yes, it\'s a café; go!"\n8;"Hi\nWell?";"He said ""no""."\n9;;好的\n'
TSV = 'Response\tQuestion\tid\nYes, it\'s a café; go!\tIs it open?\t7\nHe said "no".\t"Hi\nWell?"\t8\n好的\t\t9\n'
JSON_LINES = "".join(
    json.dumps({"Id": int(id), "Context": context.splitlines(), "Reply": text}) + "\n\n"
    for text, id, context in ENTRIES
)


def read(tmp_path, name, data):
    path = tmp_path / name
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read_replies(path)[0])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.csv", CSV),
        ("EXCEL.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("old-mac.csv", CSV.replace("\n", "\r")),
        ("german.csv", "sep=;\n" + SEMICOLONS),
        ("titled.csv", "Replies;;\n;;\n" + SEMICOLONS + ";;\n\n"),
        ("spaced.csv", CSV.replace("id,context,reply", " Id , CONTEXT , Reply ,,")),
        ("repeats.csv", CSV + "10,,  好的 \n"),
        ("tabs.tsv", TSV),
        ("unicode.tsv", TSV.encode("utf-16")),
        ("lines.jsonl", JSON_LINES),
        ("packed.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value and "\r" not in value else "",
)
def test_files_as_people_save_them_give_the_same_replies(tmp_path, name, data):
    assert read(tmp_path, name, data) == ENTRIES


def test_a_workbook_gives_the_rows_of_each_sheet_with_a_header(tmp_path, caplog):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for name, entries in {"A": ENTRIES[:2], "B": ENTRIES[2:]}.items():
        sheet = book.create_sheet(name)
        for row in [
            ["Our replies"],
            [],
            ["ID", "Context", "Reply"],
            *([float(e.id), e.context, e.text] for e in entries),
        ]:
            sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    assert list(read_replies(tmp_path / "book.xlsx")[0]) == ENTRIES
    assert "sheet Sheet has no header" in caplog.text


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("replies.txt", "\ufeffYes, go; now\r\n\r\n42\r\n"),
        ("one-column.csv", "reply\nYes, go; now\n42\n"),
        ("quoted.csv", 'Replies\n"reply"\n"Yes, go; now"\n42\n'),
        ("strings.jsonl", '"Yes, go; now"\n{"Reply": 42}\n'),
    ],
)
def test_replies_alone_keep_their_punctuation(tmp_path, name, data):
    assert read(tmp_path, name, data) == [Entry("Yes, go; now"), Entry("42")]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "reply\nfine\ncafé\n".encode("cp1252"), "line 3 is not UTF-8"),
        ("a.csv", "id,reply\n1,fine\n2,Yes, go\n", "line 3 has more cells"),
        ("a.csv", 'id,reply\n1,"open\n2,fine\n', "line 2 has a stray quotation"),
        ("a.csv", "id,reply\n1,fine\n2,\n", "line 3 has no reply"),
        ("a.csv", "1,fine\n2,good\n", "no header"),
        ("a.csv", "reply\n", "no rows"),
        ("a.jsonl", '{"reply": "fine"}\n{"reply": \n', "line 2 is not JSON"),
        ("a.jsonl", '{"reply": "\\ud83d"}\n', "line 1 has half of"),
        ("a.jsonl", '{"reply": {"a": 1}}\n', "line 1 has a dict"),
        ("a.jsonl", '{"text": "Hi", "reply": "Yo"}\n{"text": "Bye"}\n', "line 2 has no reply"),
        ("a.xlsx", "not a workbook", "as a workbook"),
        ("a.txt", "a\n".encode("utf-16-le"), "NUL bytes"),
        ("a.pdf", "x", "must end in"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause_and_line(tmp_path, name, data, cause):
    with pytest.raises(AffectError, match=cause):
        read(tmp_path, name, data)


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.csv", "answer\nHello\nReply\nBye\n", ["Hello", "Reply", "Bye"]),
        ("a.tsv", 'id\treply\n1\t"Start\n2\tmiddle\n3\tIt is 5"\n', ['"Start', "middle", 'It is 5"']),
        ("a.tsv", 'id\treply\n1\t"Wow" is all\n', ['"Wow" is all']),
        ("a.txt", "caf\u00e9\n\u200b\n\ufeffcafe\u0301\n", ["caf\u00e9"]),
    ],
)
def test_no_reply_is_taken_for_a_header_a_quotation_or_another_reply(tmp_path, name, data, texts):
    assert [entry.text for entry in read(tmp_path, name, data)] == texts
