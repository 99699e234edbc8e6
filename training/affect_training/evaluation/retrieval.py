"""The tests of `Classify`, `Retrieve` and `Rewrite`."""

import math
import random
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import bm25s
import numpy as np

from affect_server.client import Polarity, Ranker, Strategy
from affect_server.errors import AffectError
from affect_server.rdr.vetting import kept_share, tacks_on
from affect_server.rdr.words import folded_words
from affect_server.tables import read_table
from affect_training.corpora import Dialogue, clipped
from affect_training.evaluation import figures
from affect_training.evaluation.figures import Better, Figure, Row, Scored, mean, of_sums, perplexity, ratio
from affect_training.evaluation.judges import Judges
from affect_training.evaluation.subject import Subject
from affect_training.rdr.labels import Labelled

Choice = tuple[Dialogue, dict[str, bool]]  # a context, and whether each candidate is a right reply
TARGETS: tuple[Polarity, Polarity] = ("positive", "negative")
CHOICES = 10
MAX_REFERENCES = 8


@dataclass(frozen=True)
class RetrievalTests:
    subject: Subject
    judges: Judges
    dialogues: Sequence[Dialogue]
    count: int
    rng: random.Random

    def classify(self, files: Mapping[str, Sequence[Sequence[Labelled]]]) -> Scored:
        """Each file's texts come by dialogue, and are resampled so."""
        found: dict[str, Figure | None] = {}
        rows: list[Row] = []
        for name, dialogues in files.items():
            labelled, sizes = [row for rows in dialogues for row in rows], list(map(len, dialogues))
            truth = [polarity.name.lower() for _, polarity in labelled]
            guesses = self.subject.polarities_of([clipped(text) for text, _ in labelled])
            found[f"{name}.macro_f1"] = figures.macro_f1(truth, guesses, sizes)
            right = figures.by_group(np.array(truth) == guesses, sizes)
            found[f"{name}.accuracy"] = ratio(zip(right, sizes, strict=True))
            each = zip(labelled, truth, guesses, strict=True)
            rows += [{"text": text, "label": label, "classified": guess} for (text, _), label, guess in each]
        return Scored(found, rows, figures.confusion(*([row[key] for row in rows] for key in ("label", "classified"))))

    def rank(self, given: Sequence[Choice]) -> Scored:
        """The given choices, or else each true reply among others drawn at random."""
        choices = given or self._choices()
        pool = list(dict.fromkeys(reply for _, marks in choices for reply in marks))
        bm25, place = bm25s.BM25(), {reply: at for at, reply in enumerate(pool)}
        bm25.index([folded_words(reply) for reply in pool], show_progress=False)
        rows: list[Row] = []
        for context, marks in choices:
            replies = self.rng.sample(list(marks), len(marks))  # so that a tie favours none
            scores = bm25.get_scores(folded_words(" ".join(context)) or [""])[[place[reply] for reply in replies]]
            row: Row = {"context": list(map(clipped, context)), "candidates": list(map(clipped, replies))}
            rows.append(
                row | {"right": [marks[each] for each in replies], "bm25": (-scores).argsort(kind="stable").tolist()}
            )
        for ranker in typing.get_args(Ranker):
            for row, response in zip(rows, self.subject.retrieve(rows, ranker=ranker), strict=True):
                row[ranker] = list(response.ranking)
        found: dict[str, Figure | None] = {}
        for ranker in (*typing.get_args(Ranker), "bm25"):
            scored = [ranking_scores([row["right"][at] for at in row[ranker]]) for row in rows]
            found |= {f"{ranker}.{name}": mean(each[name] for each in scored) for name in scored[0]}
        return Scored(found, rows)

    def rewrite(self) -> Scored:
        """Whole replies that `Classify` calls neutral, and as many that it calls the opposite of the target."""
        replies = list(dict.fromkeys(turn for turns in self.dialogues for turn in turns[1:] or turns))
        replies = self.rng.sample(replies, min(10 * self.count, len(replies)))
        classified = dict(zip(replies, self.subject.polarities_of(replies), strict=True))
        rows: list[Row] = []
        for at, (target, opposite) in enumerate((TARGETS, TARGETS[::-1])):
            for kind, source in (("neutral", "neutral"), ("opposite", opposite)):
                texts = [text for text in replies if classified[text] == source]
                texts = (texts[at::2] if kind == "neutral" else texts)[: (self.count + 1) // 2]
                rows += [{"input": kind, "polarity": target, "text": text} for text in texts]
        found: dict[str, Figure | None] = {}
        for kind in ("neutral", "opposite"):
            if own := [row for row in rows if row["input"] == kind]:
                found |= {f"{kind}.{name}": figure for name, figure in self._rewritten(own).items()}
        return Scored(found, rows)

    def transfer(self, rows: list[Row]) -> Scored:
        """Rewrites against people's."""
        found = self._rewritten(rows)
        counts = figures.bleu_counts([row["reply"] for row in rows], [row["references"] for row in rows])
        found["bleu"] = of_sums(counts, figures.bleu_of, Better.HIGHER)
        if self.judges.polarity_judge:
            items = np.column_stack([counts, [row["judged"] == row["polarity"] for row in rows]])
            found["geometric_mean"] = of_sums(
                items, lambda sums: math.sqrt(figures.bleu_of(sums) * 100 * sums[-1] / len(rows)), Better.HIGHER
            )
        return Scored(found, rows)

    def strategies(self) -> Scored:
        """Each strategy over the server's index, asked for the two polarities in turn."""
        asked = [
            {"context": turns[:at], "polarity": TARGETS[number % 2], "seed": self.rng.getrandbits(32)}
            for number, (turns, at) in enumerate(self._places())
        ]
        groups: dict[str, list[Row]] = {
            name: [row | {"strategy": name} for row in asked] for name in typing.get_args(Strategy)
        }
        rows = [row for alike in zip(*groups.values(), strict=True) for row in alike]
        for row, response in zip(rows, self.subject.retrieve(rows), strict=True):
            fields = "source_text", "rewritten", "satisfied", "skipped_count"
            row |= {"reply": response.text} | {name: getattr(response, name) for name in fields}
        replies = [row["reply"] for row in rows]
        _annotate(rows, "judged", self.judges.polarities_of(replies))
        _annotate(rows, "relevance", self.judges.relevances([" ".join(row["context"]) for row in rows], replies))
        found: dict[str, Figure | None] = {}
        for name, own in groups.items():
            cosines = [
                (a["relevance"], b["relevance"]) for a, b in zip(own, groups["base"], strict=True) if "relevance" in a
            ]
            found |= {
                f"{name}.polarity": mean(row["judged"] == row["polarity"] for row in own if "judged" in row),
                f"{name}.satisfied": mean((row["satisfied"] for row in own), Better.NEITHER),
                f"{name}.relevance": mean(cosine for cosine, _ in cosines),
                f"{name}.relevance_share": ratio(cosines, Better.NEITHER),
                f"{name}.later_candidate": mean((row["skipped_count"] > 0 for row in own), Better.NEITHER),
            }
        return Scored(found, rows)

    def _rewritten(self, rows: list[Row]) -> dict[str, Figure | None]:
        _annotate(rows, "seed", [self.rng.getrandbits(32) for _ in rows])
        for row, response in zip(rows, self.subject.rewrite(rows), strict=True):
            row |= {"reply": response.text, "satisfied": response.satisfied}
        texts = [row[key] for key in ("reply", "text") for row in rows]
        judged, surprisals, count = self.judges.polarities_of(texts), self.judges.surprisals(texts), len(rows)
        _annotate(rows, "judged", judged[:count])
        hits = [own == rows[at % count]["polarity"] for at, own in enumerate(judged)]
        changed = [(row["text"], row["reply"]) for row in rows if row["satisfied"]]
        of_sources = perplexity(surprisals[count:])
        return {
            "polarity": mean(hits[:count]),
            "polarity_of_the_sources": mean(hits[count:], Better.NEITHER),
            "satisfied": mean((row["satisfied"] for row in rows), Better.NEITHER if judged else Better.HIGHER),
            "words_kept_when_satisfied": mean(kept_share(*pair) for pair in changed),
            "clause_added_when_satisfied": mean((tacks_on(*pair) for pair in changed), Better.LOWER),
            "perplexity": perplexity(surprisals[:count]),
            "perplexity_of_the_sources": of_sources and Figure(of_sources.value, count),
        }

    def _choices(self) -> list[Choice]:
        pool = list(dict.fromkeys(turn for turns in self.dialogues for turn in turns[1:]))
        choices = []
        for turns, at in self._places():
            drawn = self.rng.sample(pool, min(CHOICES - 1 + len(turns), len(pool)))
            if len(wrong := [reply for reply in drawn if reply not in turns]) < CHOICES - 1:
                raise AffectError(f"the dialogues have too few different replies to draw {CHOICES - 1} wrong ones")
            choices.append((turns[:at], {turns[at]: True} | dict.fromkeys(wrong[: CHOICES - 1], False)))
        return choices

    def _places(self) -> list[tuple[Dialogue, int]]:
        """Up to `count` different replies, each as its dialogue and its place there."""
        places = [(turns, at) for turns in self.dialogues for at in range(1, len(turns))]
        return self.rng.sample(places, min(self.count, len(places)))


def read_references(path: Path) -> list[Row]:
    """A row without any has its source as the one reference."""
    columns = {f"reference{number}": [f"reference{number}"] for number in range(1, 1 + MAX_REFERENCES)}
    rows: list[Row] = []
    for place, cells in read_table(path, {"text": ["text"], "target": ["target"], **columns}):
        if cells["target"].lower() not in typing.get_args(Polarity):
            raise AffectError(f"{place} needs a target of {', '.join(typing.get_args(Polarity))}")
        references = [cells[name] for name in columns if cells[name]] or [cells["text"]]
        rows.append({"text": cells["text"], "polarity": cells["target"].lower(), "references": references})
    return rows


def ranking_scores(right: Sequence[bool]) -> dict[str, float]:
    """From whether each candidate is right, best first."""
    ranks: list[float] = [rank for rank, own in enumerate(right, 1) if own] or [math.inf]
    return {
        "map": sum(found / rank for found, rank in enumerate(ranks, 1)) / len(ranks),
        "mrr": 1 / ranks[0],
        "p@1": ranks[0] == 1,
        **{f"r@{k}": sum(rank <= k for rank in ranks) / len(ranks) for k in (1, 2, 5)},
    }


def _annotate(rows: Sequence[Row], key: str, values: Sequence[object]) -> None:
    for row, value in zip(rows, values, strict=False):  # there are none from a judge that is turned off
        row[key] = value
