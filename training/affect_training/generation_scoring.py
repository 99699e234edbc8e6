"""`affectserve evaluate`'s test of `Generate`."""

import asyncio
import random
import re
import typing
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from affect_loadtest.driver import Call, drive
from affect_server.client import AsyncClient, Emotion, Options
from affect_server.errors import AffectError
from affect_training.classifier import EmotionClassifier
from affect_training.corpora import Dialogue
from affect_training.emotions import CLASSES
from affect_training.rates import rate

EMOTIONS = typing.get_args(Emotion)
PHRASE_WORDS = 3
COMMON_WORDS = 150  # a content word has four letters or more and is not among this many commonest in the data


def score_generating(
    server: str, dialogues: Sequence[Dialogue], count: int, rng: random.Random, judge_folder: Path
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The figures, and a row for each reply."""
    judge = EmotionClassifier.load(judge_folder)
    calls = _calls(dialogues, count, rng)
    replies = asyncio.run(_replies(server, calls))
    classes = [CLASSES[at] for at in judge.probabilities(replies).argmax(1).tolist()]
    rows: list[dict[str, Any]] = [
        {"context": call.context, **call.options, "reply": reply, "judged": judged}
        for call, reply, judged in zip(calls, replies, classes, strict=True)
    ]
    emotional, phrased = rows[:count], rows[count:]
    pairs = [pair for row in emotional for pair in zip(words(row["reply"]), words(row["reply"])[1:], strict=False)]
    report = {
        "emotion": rate([row["judged"] == row["emotion"] for row in emotional]),
        "by_emotion": {
            name: rate([row["judged"] == name for row in emotional if row["emotion"] == name])["rate"]
            for name in EMOTIONS
        },
        "phrase_in_a_longer_reply": rate([works_in(row["content"], row["reply"]) for row in phrased]),
        "loops": {
            name: rate([loops(row["reply"]) for row in test])["rate"]
            for name, test in (("emotion", emotional), ("phrase", phrased))
        },
        "dist_2": round(len(set(pairs)) / max(len(pairs), 1), 3),
        "mean_words": round(sum(len(words(row["reply"])) for row in rows) / len(rows), 1),
    }
    return report, rows


def words(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)*", text.lower().replace("\u2019", "'"))


def loops(reply: str) -> bool:
    """Whether some three words in a row come three times."""
    said = words(reply)
    return any(count >= 3 for count in Counter(zip(said, said[1:], said[2:], strict=False)).values())


def works_in(phrase: str, reply: str) -> bool:
    """Whether the reply has the phrase's words in a row, and at least two more."""
    wanted, said = words(phrase), words(reply)
    return len(said) >= len(wanted) + 2 and any(said[at : at + len(wanted)] == wanted for at in range(len(said)))


def _calls(dialogues: Sequence[Dialogue], count: int, rng: random.Random) -> list[Call]:
    """`count` calls for the emotions in turn, whatever the context, then `count` for another dialogue's phrase."""
    frequencies = Counter(word for turns in dialogues for turn in turns for word in words(turn))
    common = {word for word, _ in frequencies.most_common(min(COMMON_WORDS, len(frequencies) // 4))}
    phrases = [
        (owner, " ".join(span))
        for owner, turns in enumerate(dialogues)
        for turn in turns[1:]
        for span in zip(*(turn.split()[at:] for at in range(PHRASE_WORDS)), strict=False)
        if all(words(word) == [word.lower()] for word in span)
        and any(len(word) >= 4 and word.lower() not in common for word in span)
    ]
    if len({owner for owner, _ in phrases}) < 2:
        raise AffectError("fewer than 2 dialogues have a three-word phrase with a content word")
    calls = []
    for at in range(2 * count):
        chosen = owner = rng.randrange(len(dialogues))
        options = Options(seed=rng.getrandbits(32))
        if at < count:
            options["emotion"] = EMOTIONS[at % len(EMOTIONS)]
        while at >= count and owner == chosen:
            owner, options["content"] = rng.choice(phrases)
        calls.append(Call(dialogues[chosen][: rng.randrange(1, len(dialogues[chosen]))], options))
    return calls


async def _replies(server: str, calls: Sequence[Call]) -> list[str]:
    async with AsyncClient(server) as client:
        outcomes = await drive(client, calls, concurrency=32)
    if failed := [outcome for outcome in outcomes if outcome.status != grpc.StatusCode.OK]:
        raise AffectError(
            f"{len(failed)} calls to {server} failed, the first with {failed[0].status.name}: {failed[0].details}"
        )
    return [outcome.response.text for outcome in outcomes]
