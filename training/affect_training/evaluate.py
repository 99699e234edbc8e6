"""Score a running service's replies to validation dialogues, under its default sampling.

affectserve evaluate --data valid.jsonl --judge runs/judge --out replies.jsonl
"""

import asyncio
import json
import math
import random
import re
import typing
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from affect_loadtest.driver import Call, drive
from affect_server.client import DEFAULT_SERVER, AsyncClient, Emotion, Options
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_training.classifier import EmotionClassifier
from affect_training.corpora import Dialogue, Half, half_of, read_dialogues
from affect_training.emotions import CLASSES

EMOTIONS = typing.get_args(Emotion)
PHRASE_WORDS = 3
COMMON_WORDS = 150  # a content word has four letters or more and is not among this many commonest in the data


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings:
    data: Path = flag("validation dialogues")
    judge: Path = flag("emotion classifier that made no training label")
    server: str = flag("HOST:PORT of the service", DEFAULT_SERVER)
    half: Half = flag("the half of the dialogues to use; choose settings on `tune` only", "report")
    count: int = flag("replies for each of the two tests", 700, low=len(EMOTIONS))
    seed: int = flag("seed for the contexts, phrases and replies", 0, low=0)
    out: Path | None = flag("JSON Lines file for the replies", None)


def evaluate(settings: EvaluateSettings) -> None:
    dialogues = half_of(read_dialogues(settings.data), settings.half)
    if len(dialogues) < 2:
        raise AffectError(
            f"the {settings.half} half of {settings.data} has {len(dialogues)} dialogues; it needs at least 2"
        )
    if settings.out:
        settings.out.touch()  # fail now, not after the run
    judge = EmotionClassifier.load(settings.judge)
    calls = _calls(dialogues, settings.count, random.Random(settings.seed))
    replies = asyncio.run(_replies(settings.server, calls))
    classes = [CLASSES[at] for at in judge.probabilities(replies).argmax(1).tolist()]
    rows: list[dict[str, Any]] = [
        {"context": call.context, **call.options, "reply": reply, "judged": judged}
        for call, reply, judged in zip(calls, replies, classes, strict=True)
    ]
    if settings.out:
        settings.out.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    emotional, phrased = rows[: settings.count], rows[settings.count :]
    pairs = [pair for row in emotional for pair in zip(words(row["reply"]), words(row["reply"])[1:], strict=False)]
    report = {
        "emotion": _rate([row["judged"] == row["emotion"] for row in emotional]),
        "by_emotion": {
            name: _rate([row["judged"] == name for row in emotional if row["emotion"] == name])["rate"]
            for name in EMOTIONS
        },
        "phrase_in_a_longer_reply": _rate([works_in(row["content"], row["reply"]) for row in phrased]),
        "loops": {
            name: _rate([loops(row["reply"]) for row in test])["rate"]
            for name, test in (("emotion", emotional), ("phrase", phrased))
        },
        "dist_2": round(len(set(pairs)) / max(len(pairs), 1), 3),
        "mean_words": round(sum(len(words(row["reply"])) for row in rows) / len(rows), 1),
    }
    print(json.dumps(report, indent=2))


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


def _rate(hits: Sequence[bool]) -> dict[str, float]:
    """The share of hits, with half the width of its 95% interval."""
    rate = sum(hits) / len(hits)
    return {
        "rate": round(rate, 3),
        "margin": round(1.96 * math.sqrt(rate * (1 - rate) / len(hits)), 3),
        "count": len(hits),
    }
