"""The forms that a file of dialogues can have. Each reader gives dialogues as they stand in the file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from affect_server.errors import AffectError
from affect_server.tables import (
    CONTEXT_HEADINGS,
    SUFFIXES,
    Columns,
    Row,
    json_lines,
    read_table,
    read_text,
    suffix_of,
    text_lines,
)

COLUMNS: Columns = {
    "text": ("text", "utterance", "sentence", "message", "reply", "response", "answer"),
    "dialogue": ("dialogue_id", "conversation_id", "conv_id", "d_id"),
    "turn": ("turn", "turn_id", "utterance_id", "u_id"),
    "context": CONTEXT_HEADINGS,
    "emotion": ("emotion", "label"),
    "polarity": ("polarity", "sentiment", "gold_label", "label"),
    "douban": ("u_id",),
}
SENTIMENTAL_DOUBAN = {"0": "positive", "1": "neutral", "2": "negative", "3": ""}  # its authors leave out 3
PERSONA_CHAT = "best generated conversation"


class Turn(NamedTuple):
    text: str
    emotion: str = ""
    polarity: str = ""
    place: str = ""  # for messages


def read_any(path: Path) -> Iterator[list[Turn]]:
    if suffix_of(path) not in (*SUFFIXES, ".json", ".sample"):
        raise AffectError(f"{path}: a dialogue file must end in .jsonl, .csv, .tsv, .xlsx, .txt or .json")
    return read_whole_dialogues(path) or _table(path)


def read_whole_dialogues(path: Path) -> Iterator[list[Turn]] | None:
    """None if the file is a table."""
    match suffix_of(path):
        case ".txt" | ".sample":
            return (turns for right, turns in tabbed_lines(path) if right is not False)
        case ".json":
            return _topical_chat(path)
        case ".jsonl" if any(isinstance(each, dict) and "utterances" in each for _, each in json_lines(path)):
            return _json_lines(path)
        case ".csv" if PERSONA_CHAT in read_text(path).partition("\n")[0].casefold():
            return _synthetic_persona_chat(path)
    return None


def tabbed_lines(path: Path) -> Iterator[tuple[bool | None, list[Turn]]]:
    """A dialogue a line. In the Douban corpus, every line opens with 1 if its last turn is a right reply, or 0."""
    lines = [[Turn(cell, place=place) for cell in line.strip().split("\t")] for place, line in text_lines(path)]
    unmarked = [cells[0].place for cells in lines if cells[0].text not in ("0", "1") or len(cells) < 2]
    if 2 * len(unmarked) > len(lines):
        return ((None, cells) for cells in lines)
    if unmarked:
        raise AffectError(f"{unmarked[0]} must open with 1 or 0 and a tab, as most lines do")
    return ((cells[0].text == "1", cells[1:]) for cells in lines)


def _json_lines(path: Path) -> Iterator[list[Turn]]:
    def strings(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(item, str) for item in value)

    for place, record in json_lines(path):
        if not isinstance(record, dict) or not strings(texts := record.get("utterances")):
            raise AffectError(f'{place} needs "utterances", a list of strings')
        assert texts is not None
        labels = {key: record.get(key) or [""] * len(texts) for key in ("emotions", "polarities")}
        for key, given in labels.items():
            if not isinstance(given, list) or len(given) != len(texts) or not strings([each or "" for each in given]):
                raise AffectError(f'{place}: "{key}" must have a string or null for each utterance')
        each = zip(texts, *labels.values(), strict=True)
        yield [Turn(text, emotion or "", polarity or "", place) for text, emotion, polarity in each]


def _table(path: Path) -> Iterator[list[Turn]]:
    """A row is a turn of the dialogue that it names, or else a reply to its own context."""
    dialogues: dict[str | int, list[Row]] = {}
    for at, row in enumerate(read_table(path, COLUMNS)):
        dialogues.setdefault(row.cells["dialogue"] or at, []).append(row)
    for rows in dialogues.values():
        if all(row.cells["turn"].isdecimal() for row in rows):
            rows.sort(key=lambda row: int(row.cells["turn"]))
        turns = [Turn(text) for text in rows[0].cells["context"].split("\n")]
        for place, cells in rows:
            polarity = cells["polarity"]
            polarity = SENTIMENTAL_DOUBAN.get(polarity, polarity) if cells["douban"] else polarity
            turns.append(Turn(cells["text"], cells["emotion"], polarity, place))
        yield turns


def _topical_chat(path: Path) -> Iterator[list[Turn]]:
    try:
        for name, chat in json.loads(read_text(path)).items():
            yield [Turn(turn["message"].strip(), place=f"{path}, dialogue {name}") for turn in chat["content"]]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise AffectError(
            f'{path}: expected Topical-Chat\'s form, {{id: {{"content": [{{"message": ...}}]}}}}'
        ) from error


def _synthetic_persona_chat(path: Path) -> Iterator[list[Turn]]:
    for place, cells in read_table(path, {"chat": [PERSONA_CHAT]}):
        # Turns with unfilled placeholders, such as [user 1's name], would teach the model to write them.
        texts = re.findall(r"^\s*User \d: (.*)$", cells["chat"], re.MULTILINE)
        yield [Turn(text, place=place) for text in texts if "[" not in text]
