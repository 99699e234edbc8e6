"""The Delete stage, and the prompt that a generator gets from it. Training and serving both use this module.

    <|endoftext|> sentence with gaps \\n rewrite \\n

A gap is a tab, which no sentence has once its white space is folded. The target polarity is in the `EMOTION` column.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import regex

from affect_server.prompt import Prompt, PromptEncoder
from affect_server.rdr.polarity import Logits, Polarity
from affect_server.rdr.words import is_literal, opens_sentence, word_spans

GAP = "\t"
DELETE_SHARE = 0.25
MAX_SENTENCE_TOKENS = 48
TARGETS = {"neutral_generator": [Polarity.NEUTRAL], "affective_generator": [Polarity.POSITIVE, Polarity.NEGATIVE]}
WEAK = 0.2  # a word that scores under this share of the best was deleted only to make up the number


@dataclass(frozen=True)
class Deletion:
    words: list[str]  # in the sentence's order
    strong: list[str]  # those that are not weak
    remainder: str
    lighter: str  # the same, with the weak words put back
    places: tuple[int, ...] = ()  # of the strong words


class Sentence:
    def __init__(self, text: str, encoder: PromptEncoder) -> None:
        self.source = " ".join(text.split())
        self.shouted = self.source.isupper() and len(self.source.split()) > 1
        self.text = self.source.lower() if self.shouted else self.source  # capitals fall apart into many tokens
        self._spans = word_spans(self.text)
        self.words = [self.text[start:end] for start, end in self._spans]
        # The names and literals. A capital says nothing where every word has one, or where a sentence may start.
        telling = not self.shouted and any(word.islower() for word in self.words)
        opens = [not at or opens_sentence(self.text, start) for at, (start, _) in enumerate(self._spans)]
        cased = [word.capitalize() for word in self.words] if self.shouted else self.words
        self.fixed = {at for at, word in enumerate(cased) if _is_fixed(word, telling and not opens[at], encoder)}

    def variants(self, gone: Collection[int] = ()) -> list[str]:
        """The sentence less the words that are `gone`, and then that without each word in turn."""
        return [self.plain_without(gone), *(self.plain_without({*gone, at}) for at in range(len(self.words)))]

    def plain_without(self, places: Collection[int]) -> str:
        return self.without(places).replace(GAP, "")

    def without(self, places: Collection[int]) -> str:
        """The sentence with a gap for each run of these words."""
        edges = [0, *(edge for at in sorted(places) for edge in self._spans[at]), len(self.text)]
        kept = itertools.islice(itertools.pairwise(edges), 0, None, 2)
        return regex.sub(f"(?: ?{GAP})+", GAP, GAP.join(self.text[start:end] for start, end in kept))

    def count(self, share: float) -> int:
        return max(int(share * len(self.words) + 0.5), 1)

    def delete(self, logits: Logits, polarity: Polarity, share: float, gone: Collection[int] = ()) -> Deletion:
        """Remove the words whose absence most lowers the score of `polarity`. `logits` are those of `variants`.

        With words that are `gone` already, no more than half go in all.
        """
        odds = polarity.log_odds(logits)
        scores = odds[0] - odds[1:]
        count = min(self.count(share), max((len(self.words) + 1) // 2 - len(gone), 0)) if gone else self.count(share)
        ranked = [int(at) for at in (-scores).argsort(kind="stable") if at not in {*self.fixed, *gone}][:count]
        strong = [*gone, *(at for at in ranked if at == ranked[0] or scores[at] >= WEAK * scores[ranked[0]])]
        ranked += gone
        deleted, affective = ([self.words[at] for at in sorted(places)] for places in (ranked, strong))
        deleted = [word.upper() for word in deleted] if self.shouted else deleted
        return Deletion(deleted, affective, self.without(ranked), self.without(strong), tuple(strong))


def rewrite_prompt(encoder: PromptEncoder, remainder: str, target: Polarity) -> Prompt:
    spaced = remainder if remainder.startswith(GAP) else f" {remainder}"
    tokens = encoder.tokenizer.encode(spaced, add_special_tokens=False).ids
    return Prompt(encoder.join([tokens]), emotion=0 if target == Polarity.NEUTRAL else 1 + target)


def _is_fixed(word: str, capital_tells: bool, encoder: PromptEncoder) -> bool:
    if is_literal(word):
        return True
    stem = regex.split("['\u2019]", word)[0]
    if len(stem) < 2 or stem == stem.lower():
        return False
    if capital_tells and not stem.isupper():
        return True
    # Otherwise it is a name if the tokenizer knows it better with its capitals than without.
    return len(encoder.encode(stem)) < len(encoder.encode(stem.lower()))
