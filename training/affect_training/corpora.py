"""Readers for dialogue files and GoEmotions. Any file may be gzip'ed."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from affect_server.errors import AffectError
from affect_server.tables import json_lines, read_text, suffix_of

Dialogue = tuple[str, ...]
Half = Literal["tune", "report"]


def read_dialogues(path: Path) -> list[Dialogue]:
    """Dialogues of two or more turns, with white space folded and blank turns left out."""
    suffix = suffix_of(path)
    if suffix not in _READERS:
        raise AffectError(f"{path}: a dialogue file must end in {', '.join(_READERS)}, with or without .gz")
    try:
        cleaned = [tuple(" ".join(t.split()) for t in turns if t.strip()) for turns in _READERS[suffix](path)]
    except ValueError as error:
        raise AffectError(f"{path}: {error}") from error
    dialogues = [turns for turns in cleaned if len(turns) >= 2]
    if not dialogues:
        raise AffectError(f"{path} holds no dialogue of two or more turns")
    return dialogues


def half_of(dialogues: Sequence[Dialogue], half: Half) -> list[Dialogue]:
    """Split validation data by a hash of each dialogue, so that tuning never sees what is reported."""
    return [d for d in dialogues if hashlib.sha256("\n".join(d).encode()).digest()[0] % 2 == (half == "report")]


def read_goemotions(path: Path, label_count: int) -> list[tuple[str, list[int]]]:
    """Texts with their label ids, from the published TSV."""
    rows = []
    table = csv.reader(io.StringIO(read_text(path)), delimiter="\t")
    for text, labels, *_ in ([*row, ""] for row in table if any(cell.strip() for cell in row)):
        ids = [part.strip() for part in labels.split(",")]
        if not text.strip() or not all(part.isdecimal() and int(part) < label_count for part in ids):
            raise AffectError(f"{path}, line {table.line_num}: expected text, a tab, and label ids below {label_count}")
        rows.append((" ".join(text.split()), [int(part) for part in ids]))
    if not rows:
        raise AffectError(f"{path} is empty")
    return rows


def _json_lines(path: Path) -> Iterator[list[str]]:
    for place, record in json_lines(path):
        match record:
            case {"utterances": list(turns)} if all(isinstance(turn, str) for turn in turns):
                yield turns
            case _:
                raise AffectError(f'{place} needs "utterances", a list of strings')


def _topical_chat(path: Path) -> Iterator[list[str]]:
    try:
        yield from (
            [turn["message"].strip() for turn in chat["content"]] for chat in json.loads(read_text(path)).values()
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError('expected Topical-Chat\'s form, {id: {"content": [{"message": ...}]}}') from error


def _synthetic_persona_chat(path: Path) -> Iterator[list[str]]:
    column = "Best Generated Conversation"
    rows = csv.DictReader(io.StringIO(read_text(path)))
    if column not in (rows.fieldnames or ()):
        raise ValueError(f'expected Synthetic-Persona-Chat\'s form, comma-separated with a column "{column}"')
    for row in rows:
        # Turns with unfilled placeholders, such as [user 1's name], would teach the model to write them.
        yield [turn for turn in re.findall(r"^\s*User \d: (.*)$", row[column] or "", re.MULTILINE) if "[" not in turn]


_READERS: dict[str, Callable[[Path], Iterator[list[str]]]] = {
    ".jsonl": _json_lines,
    ".json": _topical_chat,
    ".csv": _synthetic_persona_chat,
}
