"""From a team's dialogue files to versions that are ready to publish: every stage, then export, then evaluation.

affectserve train retrieve --data dialogues.csv --config recipe.toml --out runs/ours

Each stage is the command of that name, with flags from its section of the config. A rerun skips those that are done.
"""

import hashlib
import json
import shutil
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from affect_export.export import SHIPPED
from affect_server import cli
from affect_server.dialogue_files import Turn
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.tables import read_text
from affect_training.corpora import clipped, read_turns
from affect_training.rdr.labels import polarity_of

Turns = Sequence[Turn]
HELD_OUT, MAX_HELD_OUT = 0.2, 2000  # dialogues; evaluation halves them again, for tuning and for reporting
PARITY_DIALOGUES, PARITY_TURNS = 56, 3
DONE = "done.json"
JUDGE = {"base-model": "distilbert/distilroberta-base", "learning-rate": 7e-5, "steps": 1000, "seed": 1}


@dataclass(frozen=True, kw_only=True)
class OwnDataSettings:
    data: tuple[Path, ...] = flag("your dialogue files, labelled or not; a fifth is held out for evaluation")
    unlabelled: tuple[Path, ...] = flag("more dialogue files to train on; any labels in them are not used", ())
    labels: tuple[Path, ...] = flag("more files of labelled texts, for the classifiers alone", ())
    goemotions: Path | None = flag("GoEmotions' train.tsv, for the same", None)
    config: Path | None = flag("TOML file with the emotions, and with flags for any stage", None)
    language: str = flag("of the data; for any but en, the config must name base models that know it", "en")
    out: Path = flag("folder for everything; the same command resumes an interrupted run")


def train_generate(settings: OwnDataSettings) -> None:
    run = _Run(settings, ["emotions", "labeller", "judge", "language-model", "ecc-layer", "drafter"])
    own = sorted({turn.emotion for turns in run.training for turn in turns[1:] if turn.emotion})
    lessons = {"labels": [run.labelled] * bool(own) + run.labels, "data": settings.goemotions}
    if not any(lessons.values()):
        raise AffectError("--data has no emotions; label some replies, or give --labels or --goemotions")
    emotions = [f"{name}={sentence}" for name, sentence in run.config.get("emotions", {}).items()] or own
    labeller = None if own else run.stage("labeller", "classifier", lessons)
    tuned = run.stage("language-model", "language-model", {"data": run.dialogues})
    sources = {"data": run.dialogues, "language-model": tuned, "labeller": labeller, "emotions": emotions}
    whole = run.stage("drafter", "drafter", {"ecc-layer": run.stage("ecc-layer", "ecc-layer", sources)})
    judge = run.stage("judge", "classifier", JUDGE | lessons)
    scoring = {"tests": ["generate", "paper"], "data": run.held_out, "judge": judge, "emotions": emotions}
    run.finish([whole], {}, scoring, ["eccrg"])


def train_retrieve(settings: OwnDataSettings) -> None:
    generators = ["neutral-generator", "affective-generator"]
    run = _Run(settings, ["discriminator", "retriever", "smn", "msn", "base", *generators])
    own = [run.labelled] if {polarity_of(turn) for turns in run.training for turn in turns if turn.polarity} else []
    trained, tests, models = [], ["classify"] if own else [], []
    if any((lessons := {"data": [*own, *run.labels], "goemotions": settings.goemotions}).values()):
        trained.append(discriminator := run.stage("discriminator", "discriminator", lessons))
        models.append("discriminator")
    elif settings.language == "en":
        discriminator = SHIPPED / "discriminator"
    else:
        raise AffectError(
            "--data has no polarities, and the shipped discriminator is English; label some, or give --labels"
        )
    replies = list(
        dict.fromkeys(turn.text for turns in run.training for turn in turns[1:] if clipped(turn.text) == turn.text)
    )
    bank = _write(settings.out / "data" / "replies.jsonl", replies) if replies else None
    if bank:
        trained.append(run.stage("retriever", "retriever", {"data": run.dialogues}))
        trained += [
            run.stage(kind, "matcher", {"data": run.dialogues, "architecture": kind}) for kind in ("smn", "msn")
        ]
        tests += ["rank", "strategies"]
        models += ["retriever", "matcher/1", "matcher/2"]
    sources: dict[str, Any] = {"data": run.files, "discriminator": discriminator}
    if "base" in run.config:
        sources |= {"base-model": str(run.stage("base", "base", {"data": run.files})), "lora-rank": 0}
    neutral = run.stage(generators[0], generators[0], sources)
    trained += [neutral, run.stage(generators[1], generators[1], sources | {"neutral-generator": neutral})]
    scoring = {"tests": [*tests, "rewrite"], "data": run.held_out, "labels": [run.held_out] if own else []}
    exports = [discriminator] * (discriminator not in trained) + trained
    run.finish(exports, {"replies": bank}, scoring, [*models, *(name.replace("-", "_") for name in generators)])


class _Run:
    def __init__(self, settings: OwnDataSettings, sections: list[str]) -> None:
        self._settings, self._stages = settings, list[tuple[Any, Any]]()
        self.config = _read_config(settings.config, [*sections, "export", "evaluate"])
        own: list[Sequence[Turns]] = [read_turns(path) for path in settings.data]
        more: list[Sequence[Turns]] = [
            [[Turn(turn.text) for turn in turns] for turns in read_turns(path)] for path in settings.unlabelled
        ]
        # By the text alone, so that a dialogue which comes twice cannot be on both sides.
        keys = sorted({_key(turns) for dialogues in own for turns in dialogues})
        held = set(keys[: min(round(HELD_OUT * len(keys)), MAX_HELD_OUT)])
        parts: list[list[Turns]] = [[turns for turns in each if _key(turns) not in held] for each in [*own, *more]]
        self.training = [turns for dialogues in parts[: len(own)] for turns in dialogues]
        (folder := settings.out / "data").mkdir(parents=True, exist_ok=True)
        self.labelled = _write_turns(folder / "training.jsonl", self.training)
        self.held_out = _write_turns(folder / "held-out.jsonl", [t for each in own for t in each if _key(t) in held])
        hidden = {turn.text for each in own for turns in each if _key(turns) in held for turn in turns}
        lessons = [
            [turn]
            for path in settings.labels
            for turns in read_turns(path)
            for turn in turns
            if turn.text not in hidden
        ]
        self.labels = [_write_turns(folder / "labels.jsonl", lessons)] if lessons else []
        files = {_write_turns(folder / f"{at}.jsonl", each): each for at, each in enumerate(parts) if each}
        self.files = list(files)
        self.dialogues = [path for path, each in files.items() if max(map(len, each)) > 1]
        sample = sorted(self.training, key=_key)[:PARITY_DIALOGUES]
        self._parity = _write_turns(folder / "parity.jsonl", [[*turns, *turns][:PARITY_TURNS] for turns in sample])

    def stage(self, name: str, command: str, flags: dict[str, Any]) -> Path:
        """Plan a stage, and return where its result will be. Nothing runs until all flags have been checked."""
        out = self._settings.out.resolve() / name
        self._stages.append(self._parse(name, ["train", command], flags | {"out": out}))
        return out

    def finish(
        self, checkpoints: list[Path], exporting: dict[str, Any], scoring: dict[str, Any], models: list[str]
    ) -> None:
        out, english = self._settings.out, self._settings.language == "en"
        repository, draft = out / "repository", out / "repository.draft"
        exporting = exporting | {"repository": draft, "parity-data": self._parity}
        exports = [self._parse("export", ["export"], exporting | {"checkpoint": each}) for each in checkpoints]
        scoring = scoring | {"repository": repository, "report": out / "report", "screen": english}
        judges = {} if english else dict.fromkeys(["polarity-judge", "relevance-judge", "fluency-judge"], "")
        evaluate, evaluation = self._parse("evaluate", ["evaluate"], scoring | judges)
        for function, settings in self._stages:
            if not (done := settings.out / DONE).exists():
                print(f"training {settings.out.name}", file=sys.stderr, flush=True)
                function(settings)
                done.write_text(_recipe(settings))
            elif done.read_text() != _recipe(settings):
                raise AffectError(
                    f"{settings.out} was trained with other settings or inputs; move it away to train it again"
                )
        made = json.dumps([[_recipe(settings) for _, settings in self._stages], self.config.get("export")])
        if not (done := repository / DONE).exists() or done.read_text() != made:
            shutil.rmtree(draft, ignore_errors=True)
            for function, settings in exports:
                function(settings)
            (draft / DONE).write_text(made)
            if repository.exists():  # it may have been served, and have versions that came from elsewhere
                repository.rename(out / f"repository.{repository.stat().st_mtime_ns}")
            draft.rename(repository)
        evaluate(evaluation)
        serving = f"affectserve serve --repository {repository}" + ("" if english else " --no-screen")
        print(f"See {out / 'report' / 'report.html'}. To serve the versions: {serving}", file=sys.stderr)
        print("To publish them to a running service:", file=sys.stderr)
        for model, _, version in (each.partition("/") for each in models):
            folder = repository / model / version if version else repository
            print(f"  affectserve models publish {model} {folder}", file=sys.stderr)

    def _parse(self, section: str, command: list[str], flags: dict[str, Any]) -> tuple[Any, Any]:
        arguments = list(command)
        given = {name.replace("_", "-"): value for name, value in self.config.get(section, {}).items()}
        for name, value in (flags | given).items():
            if isinstance(value, bool):
                arguments.append(f"--{'' if value else 'no-'}{name}")
            elif value is not None:
                arguments += [f"--{name}={item}" for item in (value if isinstance(value, list) else [value])]
        return cli.parse(arguments)


def _read_config(path: Path | None, sections: list[str]) -> dict[str, dict[str, Any]]:
    try:
        config = tomllib.loads(read_text(path)) if path else {}
    except tomllib.TOMLDecodeError as error:
        raise AffectError(f"{path} is not TOML: {error}") from error
    if unknown := [name for name, value in config.items() if name not in sections or not isinstance(value, dict)]:
        raise AffectError(f"{path} may have only the sections {', '.join(sections)}; got {unknown[0]}")
    return config


def _recipe(settings: Any) -> str:
    """With that of a base that was made here."""
    base = Path(getattr(settings, "base_model", "")) / DONE
    return f"{settings.recipe()}\n{base.read_text() if base.parent.parent == settings.out.parent else ''}"


def _key(turns: Turns) -> bytes:
    return hashlib.blake2b("\n".join(turn.text for turn in turns).encode(), digest_size=8).digest()


def _write_turns(path: Path, dialogues: Sequence[Turns]) -> Path:
    keys = "utterances", "emotions", "polarities"
    return _write(path, [dict(zip(keys, zip(*turns, strict=True), strict=False)) for turns in dialogues])


def _write(path: Path, records: Sequence[object]) -> Path:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path
