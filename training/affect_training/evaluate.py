"""Score a running service on validation data, under its default sampling.

affectserve evaluate --data valid.jsonl --judge runs/judge --out replies.jsonl
affectserve evaluate --data valid.jsonl --tests rank rewrite strategies
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from affect_server.calling import explaining_failures
from affect_server.client import DEFAULT_SERVER, Client
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.tables import read_table
from affect_training.corpora import Dialogue, Half, half_of, read_dialogues
from affect_training.generation_scoring import EMOTIONS, score_generating
from affect_training.rdr import scoring
from affect_training.rdr.labels import read_goemotions_polarities, read_goemotions_votes, read_labelled
from affect_training.screen_scoring import score_screening
from affect_training.toxicity import DEFAULT_TEACHER

Test = Literal["generate", "classify", "rank", "rewrite", "strategies", "screen"]


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings:
    tests: tuple[Test, ...] = flag("what to score (default: generate)", ())
    data: Path | None = flag("validation dialogues, for every test but classify", None)
    judge: Path | None = flag("for generate: an emotion classifier that made no training label", None)
    labels: tuple[Path, ...] = flag("for classify: tables with the columns text and polarity", ())
    goemotions: tuple[Path, ...] = flag("for classify and screen: GoEmotions files, as published", ())
    texts: tuple[Path, ...] = flag("for screen: more texts that may be abusive, one a line", ())
    teacher: str = flag("for screen: the classifier that taught the screener", DEFAULT_TEACHER)
    polarity_judge: str = flag(
        "a classifier with the labels positive and negative",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    )
    relevance_judge: str = flag(
        "a sentence encoder other than the retriever's", "sentence-transformers/all-mpnet-base-v2"
    )
    server: str = flag("HOST:PORT of the service", DEFAULT_SERVER)
    half: Half = flag("the half of the data to use; choose settings on `tune` only", "report")
    count: int = flag("replies for each rate", 700, low=len(EMOTIONS))
    seed: int = flag("seed for the contexts, phrases and replies", 0, low=0)
    out: Path | None = flag("JSON Lines file for the replies", None)


def evaluate(settings: EvaluateSettings) -> None:
    tests = settings.tests or ("generate",)
    if "generate" in tests and not settings.judge:
        raise AffectError("--judge is required for the generate test")
    if "classify" in tests and not settings.labels + settings.goemotions:
        raise AffectError("--labels or --goemotions is required for the classify test")
    if "screen" in tests and not settings.texts + settings.goemotions:
        raise AffectError("--texts or --goemotions is required for the screen test")
    dialogues = _dialogues(settings) if set(tests) - {"classify"} else []
    if settings.out:
        settings.out.touch()  # fail now, not after the run
    report: dict[str, Any] = {}
    rows: list[dict[str, Any]] = []
    with Client(settings.server) as client, explaining_failures(settings.server):
        for test in tests:
            figures, more = _run(test, settings, client, dialogues)
            report |= figures if test == "generate" else {test: figures}
            rows += more
    if settings.out:
        settings.out.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    print(json.dumps(report, indent=2))


def _dialogues(settings: EvaluateSettings) -> list[Dialogue]:
    if not settings.data:
        raise AffectError("--data is required")
    dialogues = half_of(read_dialogues(settings.data), settings.half)
    if len(dialogues) < 2:
        raise AffectError(
            f"the {settings.half} half of {settings.data} has {len(dialogues)} dialogues; it needs at least 2"
        )
    return dialogues


def _run(test: Test, settings: EvaluateSettings, client: Client, dialogues: list[Dialogue]) -> scoring.Scored:
    drawn = dialogues, settings.count, random.Random(settings.seed)
    match test:
        case "generate":
            assert settings.judge
            return score_generating(settings.server, *drawn, settings.judge)
        case "rank":
            return scoring.score_ranking(client, *drawn)
        case "rewrite":
            return scoring.score_rewriting(client, *drawn, settings.polarity_judge)
        case "strategies":
            return scoring.score_strategies(client, *drawn, (settings.polarity_judge, settings.relevance_judge))
        case "screen":
            texts = [text for path in settings.goemotions for text, _ in read_goemotions_votes(path)]
            texts += [row.cells["text"] for path in settings.texts for row in read_table(path, {"text": ["text"]})]
            half = [text for [text] in half_of([(text,) for text in texts], settings.half)]
            return score_screening(client, half, dialogues, settings.teacher)
        case "classify":
            files = {path: read_labelled(path) for path in settings.labels}
            files |= {path: read_goemotions_polarities(path) for path in settings.goemotions}
            halves = {path: [row for row in rows if half_of([row[:1]], settings.half)] for path, rows in files.items()}
            if empty := [path for path, rows in halves.items() if not rows]:
                raise AffectError(f"the {settings.half} half of {empty[0]} has no text")
            return {str(path): scoring.score_classifying(client, rows) for path, rows in halves.items()}, []
