"""`affectserve evaluate`'s tests of `Classify`, `Retrieve` and `Rewrite`. Each gives its figures and its rows."""

import random
import statistics
import typing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import bm25s
from sklearn.metrics import f1_score
from tqdm import tqdm

from affect.v1 import affect_service_pb2 as pb
from affect_server.client import Client, Polarity, Ranker, Strategy
from affect_server.errors import AffectError
from affect_server.rdr.vetting import kept_share, tacks_on
from affect_server.rdr.words import folded_words
from affect_server.stateless import MAX_BATCH
from affect_training.corpora import Dialogue
from affect_training.rates import rate
from affect_training.rdr.judges import judge_polarities, judge_relevance
from affect_training.rdr.labels import Labelled

T = TypeVar("T")
R = TypeVar("R")
Scored = tuple[dict[str, Any], list[dict[str, Any]]]
TARGETS: tuple[Polarity, Polarity] = ("positive", "negative")
CHOICES = 10
CLIENTS = 8


def score_classifying(client: Client, labelled: Sequence[Labelled]) -> dict[str, Any]:
    truth = [polarity.name.lower() for _, polarity in labelled]
    guesses = polarities_of(client, [text for text, _ in labelled])
    return {
        "macro_f1": round(f1_score(truth, guesses, average="macro"), 3),
        "accuracy": rate([guess == right for guess, right in zip(guesses, truth, strict=True)]),
    }


def score_ranking(client: Client, dialogues: Sequence[Dialogue], count: int, rng: random.Random) -> Scored:
    """How often each ranker puts the true reply first, among replies drawn at random from other dialogues."""
    pool = list(dict.fromkeys(turn for turns in dialogues for turn in turns[1:]))
    if len(pool) < CHOICES + max(map(len, dialogues)):
        raise AffectError(f"the dialogues have too few different replies to draw {CHOICES - 1} wrong ones")
    bm25, place = bm25s.BM25(), {reply: at for at, reply in enumerate(pool)}
    bm25.index([folded_words(reply) for reply in pool], show_progress=False)
    rows: list[dict[str, Any]] = []
    for turns, at in _places(dialogues, count, rng):
        wrong = [reply for reply in rng.sample(pool, CHOICES - 1 + len(turns)) if reply not in turns][: CHOICES - 1]
        candidates = rng.sample([turns[at], *wrong], CHOICES)
        scores = bm25.get_scores(folded_words(" ".join(turns[:at])) or [""])
        best = max(candidates, key=lambda reply: scores[place[reply]])
        rows.append({"context": turns[:at], "reply": turns[at], "candidates": candidates, "bm25": best})

    def choose(row: dict[str, Any]) -> None:
        for ranker in typing.get_args(Ranker):
            row[ranker] = client.retrieve(row["context"], candidates=row["candidates"], ranker=ranker).text

    each_of(choose, rows, "ranking")
    names = (*typing.get_args(Ranker), "bm25")
    return {name: rate([row[name] == row["reply"] for row in rows]) for name in names}, rows


def score_rewriting(
    client: Client, dialogues: Sequence[Dialogue], count: int, rng: random.Random, judge: str
) -> Scored:
    """Whole replies that `Classify` calls neutral, and as many that it calls the opposite of the target."""
    replies = list(dict.fromkeys(turns[at] for turns, at in _places(dialogues, 10 * count, rng)))
    found = dict(zip(replies, polarities_of(client, replies), strict=True))
    rows: list[dict[str, Any]] = []
    for at, (target, opposite) in enumerate((TARGETS, TARGETS[::-1])):
        for kind, source in (("neutral", "neutral"), ("opposite", opposite)):
            texts = [text for text in replies if found[text] == source]
            texts = (texts[at::2] if kind == "neutral" else texts)[: (count + 1) // 2]
            rows += [{"input": kind, "target": target, "source": text, "seed": rng.getrandbits(32)} for text in texts]
    responses = each_of(lambda row: client.rewrite(row["source"], row["target"], seed=row["seed"]), rows, "rewriting")
    judged = judge_polarities(judge, [*(each.text for each in responses), *(row["source"] for row in rows)])
    for row, response, after, before in zip(rows, responses, judged, judged[len(rows) :], strict=False):
        row |= {"text": response.text, "satisfied": response.satisfied, "judged": after, "source_judged": before}

    def figures(own: list[dict[str, Any]]) -> dict[str, Any]:
        changed = [(row["source"], row["text"]) for row in own if row["satisfied"]]
        return {
            "polarity": rate([row["judged"] == row["target"] for row in own]),
            "polarity_of_the_sources": _mean(row["source_judged"] == row["target"] for row in own),
            "satisfied": _mean(row["satisfied"] for row in own),
            "words_kept_when_satisfied": _mean(kept_share(*pair) for pair in changed),
            "clause_added_when_satisfied": _mean(tacks_on(*pair) for pair in changed),
        }

    groups = {kind: [row for row in rows if row["input"] == kind] for kind in ("neutral", "opposite")}
    return {kind: figures(own) for kind, own in groups.items() if own}, rows


def score_strategies(
    client: Client, dialogues: Sequence[Dialogue], count: int, rng: random.Random, judges: tuple[str, str]
) -> Scored:
    """Each strategy over the server's index, asked for the two polarities in turn. `judges`: polarity, relevance."""
    rows: list[dict[str, Any]] = [
        {"context": turns[:at], "target": TARGETS[number % 2], "strategy": strategy, "seed": seed}
        for number, (turns, at) in enumerate(_places(dialogues, count, rng))
        for seed in [rng.getrandbits(32)]
        for strategy in typing.get_args(Strategy)
    ]
    responses = each_of(
        lambda row: client.retrieve(row["context"], polarity=row["target"], strategy=row["strategy"], seed=row["seed"]),
        rows,
        "retrieving",
    )
    texts = [response.text for response in responses]
    relevances = judge_relevance(judges[1], [" ".join(row["context"]) for row in rows], texts)
    for row, response, judged, relevance in zip(
        rows, responses, judge_polarities(judges[0], texts), relevances, strict=True
    ):
        fields = ("text", "source_text", "rewritten", "satisfied", "skipped_count")
        row |= {name: getattr(response, name) for name in fields} | {"judged": judged, "relevance": relevance}
    report = {}
    for strategy in typing.get_args(Strategy):
        own = [row for row in rows if row["strategy"] == strategy]
        report[strategy] = {
            "polarity": rate([row["judged"] == row["target"] for row in own]),
            **{name: _mean(row[name] for row in own) for name in ("relevance", "satisfied", "rewritten")},
            "later_candidate": _mean(row["skipped_count"] > 0 for row in own),
        }
    return report, rows


def _places(dialogues: Sequence[Dialogue], count: int, rng: random.Random) -> list[tuple[Dialogue, int]]:
    """Up to `count` different replies, each as its dialogue and its place there."""
    places = [(turns, at) for turns in dialogues for at in range(1, len(turns))]
    return rng.sample(places, min(count, len(places)))


def polarities_of(client: Client, texts: Sequence[str]) -> list[str]:
    responses = (client.classify(texts[at : at + MAX_BATCH]) for at in range(0, len(texts), MAX_BATCH))
    names = (pb.Polarity.Name(result.polarity) for response in responses for result in response.results)
    return [name.removeprefix("POLARITY_").lower() for name in names]


def each_of(call: Callable[[T], R], items: Sequence[T], task: str) -> list[R]:
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(tqdm(pool.map(call, items), task, len(items), mininterval=5, delay=5))


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return round(statistics.fmean(listed), 4) if listed else None
