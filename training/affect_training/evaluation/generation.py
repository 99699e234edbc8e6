"""The tests of `Generate`."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from affect_server.errors import AffectError
from affect_server.rdr.words import folded_words
from affect_training.corpora import Dialogue
from affect_training.evaluation import figures
from affect_training.evaluation.figures import Better, Figure, Row, Scored, mean, perplexity, ratio
from affect_training.evaluation.judges import Judges
from affect_training.evaluation.subject import Subject
from affect_training.examples import MAX_REPLY_CHARACTERS

PHRASE_WORDS = 3
COMMON_WORDS = 150  # a content word has four letters or more and is not among this many commonest in the data
OPPOSED = dict.fromkeys(["admiration", "approval", "joy"], "negative") | dict.fromkeys(
    ["caring", "sadness"], "positive"
)


@dataclass(frozen=True)
class GenerationTests:
    subject: Subject
    judges: Judges
    dialogues: Sequence[Dialogue]
    count: int
    rng: random.Random
    emotions: Sequence[str]

    def generate(self) -> Scored:
        """The emotions in turn, whatever the context."""
        rows = self._ask(
            [self._draw() | {"emotion": self.emotions[at % len(self.emotions)]} for at in range(self.count)]
        )
        replies, right = [row["reply"] for row in rows], self._judge(rows)
        contexts = [" ".join(row["context"]) for row in rows]
        cosines = self.judges.relevances(2 * contexts, replies + [row["true_reply"] for row in rows])
        relevance = list(zip(cosines[: len(rows)], cosines[len(rows) :], strict=True))
        found = {
            "emotion": mean(right),
            "relevance_share": ratio(relevance),
            "perplexity": perplexity(self.judges.surprisals(replies)),
            "loops": mean(map(loops, replies), Better.LOWER),
            "dist_1": distinct(replies, 1),
            "dist_2": distinct(replies, 2),
            "words": mean((len(folded_words(reply)) for reply in replies), Better.NEITHER),
        }
        for at, name in enumerate(self.emotions):
            own = slice(at, None, len(self.emotions))
            said = Counter(tuple(folded_words(reply)) for reply in replies[own])
            found[f"{name}.emotion"] = mean(right[own])
            found[f"{name}.relevance_share"] = ratio(relevance[own], Better.NEITHER)
            found[f"{name}.commonest_reply"] = Figure(max(said.values()) / said.total(), said.total())
        return Scored(found, rows, figures.confusion([row["emotion"] for row in rows], [row["judged"] for row in rows]))

    def against(self) -> Scored:
        """An emotion whose polarity is the opposite of the last turn's, or of the content's."""
        emotions = [name for name in self.emotions if name in OPPOSED]
        if not emotions or not self.judges.polarity_judge:
            raise AffectError(f"the against test needs a --polarity-judge and one of the emotions {', '.join(OPPOSED)}")
        drawn = self._with_phrases(2 * self.count)
        found = self.judges.polarities_of([text for row in drawn for text in (row["context"][-1], row["content"])])
        rows: list[Row] = []
        for at in range(self.count):
            emotion, by_content = emotions[at % len(emotions)], at // len(emotions) % 2
            if fitting := [
                row for row, own in zip(drawn, found[by_content::2], strict=True) if own == OPPOSED[emotion]
            ]:
                row = self.rng.choice(fitting) | {"emotion": emotion, "seed": self.rng.getrandbits(32)}
                rows.append(row if by_content else row | {"content": ""})
        right = self._judge(self._ask(rows))
        kinds = {
            kind: mean(own for own, row in zip(right, rows, strict=True) if bool(row["content"]) == (kind == "content"))
            for kind in ("context", "content")
        }
        return Scored({"emotion": mean(right), **{f"{kind}.emotion": each for kind, each in kinds.items()}}, rows)

    def phrase(self) -> Scored:
        """Three words of another dialogue, first asked for and then required."""
        asked = self._ask(self._with_phrases(self.count))
        required = self._ask([row | {"require_content": True} for row in asked])
        found: dict[str, Figure | None] = {}
        for kind, rows in {"asked": asked, "required": required}.items():
            spare = [spare_words(row["content"], row["reply"]) for row in rows]
            found |= {
                f"{kind}.appears": mean(each is not None for each in spare),
                f"{kind}.merely_echoed": mean((each in (0, 1) for each in spare), Better.LOWER),
                f"{kind}.loops": mean((loops(row["reply"]) for row in rows), Better.LOWER),
                f"{kind}.perplexity": perplexity(self.judges.surprisals([row["reply"] for row in rows])),
            }
        return Scored(found, asked + required)

    def paper(self) -> Scored:
        """The paper's protocol: the true reply is the content."""
        drawn = (self._draw() for _ in range(10 * self.count))
        usable = [row for row in drawn if len(row["true_reply"].encode()) <= MAX_REPLY_CHARACTERS][: self.count]
        rows = self._ask([row | {"content": row["true_reply"]} for row in usable])
        counts = figures.bleu_counts([row["reply"] for row in rows], [[row["true_reply"]] for row in rows])
        found = {
            "bleu_2": figures.of_sums(counts, lambda sums: figures.bleu_of(sums, 2), Better.HIGHER),
            "bleu_4": figures.of_sums(counts, figures.bleu_of, Better.HIGHER),
        }
        return Scored(found, rows)

    def _draw(self, turns: Dialogue = ()) -> Row:
        turns = turns or self.rng.choice(self.dialogues)
        seed, at = self.rng.getrandbits(32), self.rng.randrange(1, len(turns))
        return {"context": turns[:at], "true_reply": turns[at], "seed": seed}

    def _with_phrases(self, count: int) -> list[Row]:
        frequencies = Counter(word for turns in self.dialogues for turn in turns for word in folded_words(turn))
        common = {word for word, _ in frequencies.most_common(min(COMMON_WORDS, len(frequencies) // 4))}
        phrases = [
            (turns, " ".join(span))
            for turns in self.dialogues
            for turn in turns[1:]
            for span in zip(*(turn.split()[at:] for at in range(PHRASE_WORDS)), strict=False)
            if all(re.fullmatch(r"\w+(?:['\u2019]\w+)*", word) for word in span)
            and any(len(word) >= 4 and word not in common for word in folded_words(" ".join(span)))
        ]
        if len({owner for owner, _ in phrases}) < 2:
            raise AffectError("fewer than 2 dialogues have a three-word phrase with a content word")
        rows: list[Row] = []
        while len(rows) < count:
            turns, (owner, phrase) = self.rng.choice(self.dialogues), self.rng.choice(phrases)
            if owner != turns:
                rows.append(self._draw(turns) | {"content": phrase})
        return rows

    def _ask(self, rows: list[Row]) -> list[Row]:
        for row, response in zip(rows, self.subject.generate(rows), strict=True):
            row["reply"] = response.text
        return rows

    def _judge(self, rows: Sequence[Row]) -> list[bool]:
        for row, judged in zip(rows, self.judges.emotions_of([row["reply"] for row in rows]), strict=True):
            row["judged"] = judged
        return [row["judged"] == row["emotion"] for row in rows]


def _grams(text: str, size: int) -> list[tuple[str, ...]]:
    said = folded_words(text)
    return [tuple(said[at : at + size]) for at in range(len(said) - size + 1)]


def distinct(replies: Sequence[str], size: int) -> Figure:
    """It falls as the sample grows, and resampling would bias it, so it has no interval."""
    grams = [gram for reply in replies for gram in _grams(reply, size)]
    return Figure(len(set(grams)) / max(len(grams), 1), len(replies))


def loops(reply: str) -> bool:
    """Whether some three words in a row come three times."""
    return any(count >= 3 for count in Counter(_grams(reply, 3)).values())


def spare_words(phrase: str, reply: str) -> int | None:
    """How many more words the reply has than the phrase; None if it does not have the phrase's words in a row."""
    wanted = tuple(folded_words(phrase))
    return len(folded_words(reply)) - len(wanted) if wanted in _grams(reply, len(wanted)) else None
