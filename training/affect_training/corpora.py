"""Dialogues and labelled texts, cleaned for training and evaluation."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import regex

from affect_server.dialogue_files import Turn, read_any, tabbed_lines
from affect_server.errors import AffectError
from affect_server.prompt import fold_label
from affect_server.rdr.inputs import MAX_TEXT_TOKENS
from affect_server.rdr.words import joiner
from affect_server.tables import delimited_rows, read_text

Dialogue = tuple[str, ...]
Half = Literal["tune", "report"]
_START = regex.compile(rf"(?:\s*+(?>[a-zA-Z]{{1,4}}|\S)){{0,{MAX_TEXT_TOKENS - 16}}}")


def read_turns(path: Path) -> list[tuple[Turn, ...]]:
    """Dialogues of one turn or more, with white space folded, blank turns left out, and labels in lower case."""
    dialogues = [[turn for turn in turns if turn.text.strip()] for turns in read_any(path)]
    clean = _cleaner(turn.text for turns in dialogues for turn in turns)
    cleaned = [
        tuple(
            Turn(clean(text), fold_label(emotion), fold_label(polarity), place)
            for text, emotion, polarity, place in turns
        )
        for turns in dialogues
        if turns
    ]
    if not cleaned:
        raise AffectError(f"{path} holds no dialogue")
    return cleaned


def read_dialogues(path: Path, least_turns: int = 2) -> list[Dialogue]:
    dialogues = [tuple(turn.text for turn in turns) for turns in read_turns(path) if len(turns) >= least_turns]
    if not dialogues:
        raise AffectError(f"{path} holds no dialogue of two or more turns")
    return dialogues


def read_candidates(path: Path) -> list[tuple[Dialogue, dict[str, bool]]]:
    """From a file like the Douban corpus's test set: each context that has a right reply, with its candidates."""
    lines = [(right, [turn.text for turn in turns]) for right, turns in tabbed_lines(path)]
    clean, found = _cleaner(text for _, turns in lines for text in turns), []
    for context, group in itertools.groupby(lines, lambda line: line[1][:-1]):
        marks = {clean(turns[-1]): bool(right) for right, turns in sorted(group, key=lambda line: bool(line[0]))}
        if any(marks.values()):
            found.append((tuple(clean(turn) for turn in context if turn.strip()), marks))
    if not found:
        raise AffectError(f"{path} needs a line for each candidate: 1 or 0, the context's turns and it, between tabs")
    return found


def clipped(text: str) -> str:
    """As much of the text's start as a request is all but sure to take."""
    match = _START.match(text)
    return match[0] if match else text


def _cleaner(texts: Iterable[str]) -> Callable[[str], str]:
    join = joiner(texts)
    return lambda text: join(" ".join(text.split()))


def half_of(dialogues: Sequence[Dialogue], half: Half) -> list[Dialogue]:
    """Split validation data by a hash of each dialogue, so that tuning never sees what is reported."""
    return [d for d in dialogues if hashlib.sha256("\n".join(d).encode()).digest()[0] % 2 == (half == "report")]


def read_goemotions(path: Path, label_count: int) -> list[tuple[str, list[int]]]:
    """Texts with their label ids, from the published TSV."""
    rows = []
    for place, cells in delimited_rows(path, read_text(path), "\t"):
        text, labels, *_ = *cells, ""
        ids = [part.strip() for part in labels.split(",")]
        if not text.strip() or not all(part.isdecimal() and int(part) < label_count for part in ids):
            raise AffectError(f"{place}: expected text, a tab, and label ids below {label_count}")
        rows.append((" ".join(text.split()), [int(part) for part in ids]))
    if not rows:
        raise AffectError(f"{path} is empty")
    return rows
