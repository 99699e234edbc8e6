"""Score a service, a repository or checkpoints on validation data, alone or beside a baseline.

affectserve evaluate --data valid.jsonl --judge runs/judge --report report
affectserve evaluate --data valid.jsonl --tests rank --checkpoint runs/retriever --baseline-repository model_repository
"""

import contextlib
import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from affect_server.access import Access
from affect_server.calling import explaining_failures, parse_pins
from affect_server.client import DEFAULT_SERVER, Client
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.repository import FLOWS, GENERATORS, PARTS, SCREENER, Flow
from affect_server.tables import read_table
from affect_training.corpora import Dialogue, Half, clipped, half_of, read_candidates, read_dialogues, read_turns
from affect_training.emotions import sentences_of
from affect_training.evaluation.figures import Scored
from affect_training.evaluation.generation import GenerationTests
from affect_training.evaluation.judges import Judges
from affect_training.evaluation.report import Report
from affect_training.evaluation.retrieval import RetrievalTests, read_references
from affect_training.evaluation.screening import score_screening
from affect_training.evaluation.subject import Subject, serving
from affect_training.rdr.labels import Labelled, polarity_of, read_goemotions_polarities, read_goemotions_votes
from affect_training.toxicity import DEFAULT_TEACHER

Test = Literal[
    "generate", "against", "phrase", "paper", "classify", "rank", "rewrite", "transfer", "strategies", "screen"
]
GENERATING: tuple[Test, ...] = ("generate", "against", "phrase", "paper")
DEFAULT_TESTS: tuple[Test, ...] = ("generate", "phrase")
MODELS: dict[Test, Sequence[str]] = {
    **dict.fromkeys(GENERATING, PARTS),
    "classify": ["discriminator"],
    "rank": ["retriever", "matcher"],
    "rewrite": ["discriminator", *GENERATORS],
    "transfer": ["discriminator", *GENERATORS],
    "strategies": FLOWS["retrieve"],
    "screen": [SCREENER],
}
SIDE = "server", "repository", "checkpoint", "pin", "control_strength", "best_of"  # a baseline has these too
TIMEOUT_S = 600


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Access, Judges):
    tests: tuple[Test, ...] = flag("what to score (default: generate and phrase)", ())
    data: Path | None = flag("validation dialogues", None)
    emotions: tuple[str, ...] = flag("for generate and against: those to ask for (default: the judge's)", ())
    labels: tuple[Path, ...] = flag("for classify: dialogue files or tables whose texts have polarities", ())
    goemotions: tuple[Path, ...] = flag("for classify and screen: GoEmotions files, as published", ())
    candidates: Path | None = flag("for rank, in place of --data: a file like the Douban corpus's test set", None)
    references: Path | None = flag("for transfer: a table with text, target, reference1, reference2 and so on", None)
    texts: tuple[Path, ...] = flag("for screen: more texts that may be abusive, one a line", ())
    teacher: str = flag("for screen: the classifier that taught the screener", DEFAULT_TEACHER)
    server: str = flag("HOST:PORT of the service to score", DEFAULT_SERVER)
    pin: tuple[str, ...] = flag("MODEL=VERSION, for each model that must answer in a certain version", ())
    repository: Path | None = flag("score a copy of this model repository instead", None)
    checkpoint: tuple[Path, ...] = flag("score these, on top of --repository or else of the shipped weights", ())
    control_strength: float | None = flag("for every Generate call", None)
    best_of: int | None = flag("for every Generate call", None)
    baseline_server: str | None = flag("compare with this service; the other baseline flags are as above", None)
    baseline_pin: tuple[str, ...] = flag("compare with these versions", ())
    baseline_repository: Path | None = flag("compare with this repository", None)
    baseline_checkpoint: tuple[Path, ...] = flag("compare with these checkpoints", ())
    baseline_control_strength: float | None = flag("compare with this strength; 0 leaves out the ECC-layer", None)
    baseline_best_of: int | None = flag("compare with this many", None)
    no_worse: bool = flag("fail if a figure is worse than the baseline's by more than chance", False)
    screen: bool = flag("whether a service that is started here screens its replies", True)
    half: Half = flag("the half of --data and --labels to use; choose settings on `tune` only", "report")
    count: int = flag("replies for each rate", 700, low=2)
    seed: int = flag("seed for the contexts, phrases and replies", 0, low=0)
    out: Path | None = flag("JSON Lines file for the replies", None)
    report: Path | None = flag("folder for report.json and report.html", None)

    def uses(self, model: str) -> bool:
        return any(model in MODELS[test] for test in self.tests or DEFAULT_TESTS)


def evaluate(settings: EvaluateSettings) -> None:
    tests = {test: _prepare(test, settings) for test in settings.tests or DEFAULT_TESTS}
    compared = any(getattr(settings, f"baseline_{name}") not in (None, ()) for name in SIDE)
    if settings.no_worse and not compared:
        raise AffectError("--no-worse needs a baseline")
    if settings.out:
        settings.out.touch()  # fail now, not after the run
    if settings.report:
        settings.report.mkdir(parents=True, exist_ok=True)
    results: list[dict[str, Scored]] = []
    for prefix in ("", "baseline_")[: 1 + compared]:
        with _subject(settings, prefix, list(tests)) as subject:
            results.append({name: test(subject) for name, test in tests.items()})
    report = Report(results[0], results[1] if compared else {})
    print(figures := json.dumps(report.as_json(), indent=2, ensure_ascii=False))
    if settings.out:
        rows = ({"test": test} | row for test, scored in report.results.items() for row in scored.rows)
        settings.out.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    if settings.report:
        (settings.report / "report.json").write_text(figures, encoding="utf-8")
        (settings.report / "report.html").write_text(report.page(), encoding="utf-8")
    if settings.no_worse and (worse := report.worse()):
        raise AffectError(f"it does worse than the baseline: {'; '.join(worse)}")


@contextlib.contextmanager
def _subject(settings: EvaluateSettings, prefix: str, tests: Sequence[Test]) -> Iterator[Subject]:
    """A baseline that names no service, repository or checkpoint has the same ones."""
    server, repository, checkpoints, pins, strength, best_of = (getattr(settings, prefix + name) for name in SIDE)
    if not (server or repository or checkpoints):
        server, repository, checkpoints = settings.server, settings.repository, settings.checkpoint
    with contextlib.ExitStack() as stack:
        access: Access = settings
        if repository or checkpoints:
            flows: set[Flow] = {"generate" if test in GENERATING else "retrieve" for test in tests}
            server, access = (
                stack.enter_context(serving(repository, checkpoints, sorted(flows), settings.screen)),
                Access(),
            )
        client = stack.enter_context(Client(server, TIMEOUT_S, access=access))
        stack.enter_context(explaining_failures(server))
        yield Subject(client, parse_pins(pins), {"control_strength": strength, "best_of": best_of})


def _prepare(test: Test, settings: EvaluateSettings) -> Callable[[Subject], Scored]:
    """Reads the test's files now, so that a fault in them costs no run."""
    by_itself = test in ("classify", "transfer") or (test == "rank" and settings.candidates)
    dialogues = [] if by_itself else _dialogues(settings, 1 if test == "rewrite" else 2)

    def retrieval(subject: Subject) -> RetrievalTests:
        return RetrievalTests(subject, settings, dialogues, settings.count, random.Random(settings.seed))

    match test:
        case "classify":
            files = _labelled(settings)
            return lambda subject: retrieval(subject).classify(files)
        case "rank":
            choices = read_candidates(settings.candidates) if settings.candidates else []
            return lambda subject: retrieval(subject).rank(choices)
        case "transfer":
            if not settings.references:
                raise AffectError("--references is required for the transfer test")
            rows = read_references(settings.references)
            return lambda subject: retrieval(subject).transfer([dict(row) for row in rows])
        case "rewrite" | "strategies":
            return lambda subject: getattr(retrieval(subject), test)()
        case "screen":
            texts = [text for path in settings.goemotions for text, _ in read_goemotions_votes(path)]
            texts += [row.cells["text"] for path in settings.texts for row in read_table(path, {"text": ["text"]})]
            if not (half := [text for [text] in half_of([(text,) for text in texts], settings.half)]):
                raise AffectError("--texts or --goemotions is required for the screen test")
            return lambda subject: score_screening(subject, half, dialogues, settings.teacher)
    emotions = list(sentences_of(settings.classifier.classes, settings.emotions)) if test in GENERATING[:2] else []
    if settings.count < len(emotions):
        raise AffectError(f"--count must be at least the number of emotions, {len(emotions)}; got {settings.count}")
    drawn = settings, dialogues, settings.count
    return lambda subject: getattr(GenerationTests(subject, *drawn, random.Random(settings.seed), emotions), test)()


def _dialogues(settings: EvaluateSettings, least_turns: int) -> list[Dialogue]:
    if not settings.data:
        raise AffectError("--data is required")
    dialogues = half_of(read_dialogues(settings.data, least_turns), settings.half)
    if len(dialogues) < 2:
        raise AffectError(
            f"the {settings.half} half of {settings.data} has {len(dialogues)} dialogues; it needs at least 2"
        )
    return [tuple(map(clipped, turns)) for turns in dialogues]


def _labelled(settings: EvaluateSettings) -> dict[str, list[list[Labelled]]]:
    """By file and dialogue."""
    files = {
        path: [
            labelled
            for turns in read_turns(path)
            if half_of([tuple(turn.text for turn in turns)], settings.half)
            and (labelled := [(turn.text, polarity_of(turn)) for turn in turns if turn.polarity])
        ]
        for path in settings.labels
    }
    for path in settings.goemotions:
        files[path] = [[row] for row in read_goemotions_polarities(path) if half_of([row[:1]], settings.half)]
    if not files:
        raise AffectError("--labels or --goemotions is required for the classify test")
    if empty := [path for path, rows in files.items() if not rows]:
        raise AffectError(f"the {settings.half} half of {empty[0]} has no text with a polarity")
    apart = len({path.name for path in files}) == len(files)
    return {path.name if apart else str(path): rows for path, rows in files.items()}
