"""Holds a sampled rewrite to its source: the same casing, names and numbers, and no phrase tacked on."""

import itertools
from collections import Counter
from collections.abc import Collection
from difflib import SequenceMatcher

import regex

from affect_server.rdr.delete import Sentence
from affect_server.rdr.words import clauses, folded_words, is_literal, without_stray_spaces, word_spans, words

MAX_NEW_WORDS = 3  # beyond those that take the place of others
_ENCLOSING = regex.compile(r'(?<![:;=]-?[()]*)[\p{Ps}\p{Pe}"\u201c\u201d]')  # brackets and quotes, but no emoticon's


def kept_share(source: str, rewrite: str) -> float:
    """The share of the source's words that the rewrite has."""
    before = Counter(folded_words(source))
    return (before & Counter(folded_words(rewrite))).total() / max(before.total(), 1)


def closeness(source: str, rewrite: str) -> float:
    """From 0 to 1, where the words and their order are the same."""
    return SequenceMatcher(None, folded_words(source), folded_words(rewrite), autojunk=False).ratio()


def residue(source: str, rewrite: str) -> str:
    """The rewrite without its new words. If that has the old polarity, they have only been laid over it."""
    known = set(folded_words(source))
    for (start, end), word in zip(reversed(word_spans(rewrite)), reversed(folded_words(rewrite)), strict=True):
        if word not in known:
            rewrite = rewrite[:start].rstrip() + rewrite[end:]
    return rewrite.strip()


def tacks_on(source: str, rewrite: str) -> bool:
    """Whether the rewrite has a further clause, with none of the source's words."""
    known, parts = set(folded_words(source)), clauses(rewrite)
    return len(parts) > len(clauses(source)) and any(known.isdisjoint(folded_words(part)) for part in parts)


def adds_any(source: str, rewrite: str, unwanted: Collection[str]) -> bool:
    return any(word in unwanted for word in Counter(folded_words(rewrite)) - Counter(folded_words(source)))


def is_faithful(sentence: Sentence, rewrite: str, affective: Collection[str] = ()) -> bool:
    """A word in capitals may be a name, so it must stay unless it is among the `affective` ones."""
    before, after = folded_words(sentence.text), folded_words(rewrite)
    fixed = Counter(
        before[at]
        for at, word in enumerate(sentence.words)
        if at in sentence.fixed or (len(word) > 1 and word.isupper() and word not in affective)
    )
    return (
        after not in ([], before)
        and len(after) <= len(before) + MAX_NEW_WORDS
        and (Counter(before) - Counter(after)).total() <= (len(before) + 1) // 2
        and fixed <= Counter(after)
        and list(filter(is_literal, after)) == list(filter(is_literal, before))
        and _ENCLOSING.findall(rewrite) == _ENCLOSING.findall(sentence.text)
        and _stutters(after) <= _stutters(before)
        and rewrite.isprintable() >= sentence.text.isprintable()
        and rewrite.count("\ufffd") <= sentence.text.count("\ufffd")
        and not tacks_on(sentence.text, rewrite)
    )


def recased(sentence: Sentence, rewrite: str) -> str:
    """The rewrite, with the source's spelling of the words that it kept, and the source's habit for the rest."""
    if without_stray_spaces(sentence.source) == sentence.source:
        rewrite = without_stray_spaces(rewrite)
    if sentence.shouted or sentence.source.islower():
        return rewrite.upper() if sentence.shouted else rewrite.lower()
    before, after, spans = sentence.words, words(rewrite), word_spans(rewrite)
    if len(before) > 2 and all(word.istitle() for word in before):
        after = [word.capitalize() for word in after]
    matcher = SequenceMatcher(None, folded_words(sentence.text), folded_words(rewrite), autojunk=False)
    for old, new, size in matcher.get_matching_blocks():
        for at in range(size):
            # A word that has left the first place loses its capital, unless the generator says otherwise.
            if old + at or not new or 0 in sentence.fixed:
                after[new + at] = before[old + at]
    if after and after[0].islower() and not is_literal(after[0]) and before[0][0].isupper():
        after[0] = after[0][0].upper() + after[0][1:]
    for (start, end), word in zip(reversed(spans), reversed(after), strict=True):
        rewrite = rewrite[:start] + word + rewrite[end:]
    return rewrite


def _stutters(said: list[str]) -> int:
    """How many words repeat the one before, and how many pairs of words come again."""
    pairs = list(itertools.pairwise(said))
    return sum(first == second for first, second in pairs) + len(pairs) - len(set(pairs))
