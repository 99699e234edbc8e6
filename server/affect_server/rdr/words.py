"""Words, clauses and sentences, by Unicode's rules and properties. Chinese words come from a dictionary."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import regex
import rjieba

Span = tuple[int, int]
# What a rewrite must not touch: an address, a handle, a template's field, a tag, a number with its sign and currency.
# An address takes in no Chinese, which has no space to end it.
_LITERAL = (
    r"\b(?:[^\W\p{Han}]|[.+-]){1,64}(?:://|@|\.\p{LC}{2,}/)[^\s\p{Han}]*(?:[^\W\p{Han}]|/)|"
    r"\b(?:[a-z\d-]{2,64}\.){1,4}[a-z]{2,4}\b|(?<!\S)@\w+|\{+[^{}\n]{0,64}\}+|</?\p{L}[^<>\n]{0,64}>|"
    r"(?:(?<!\S)[-+#])?\p{Sc}?\d+(?:[.,:/]\d+)*[\p{Sc}%\p{LC}]*"
)
# Emoji and emoticons count as words, since they carry affect.
_WORD = regex.compile(
    rf"(?w){_LITERAL}|[:;=]-?[()]+|(?=\p{{Extended_Pictographic}})\X|(?P<chinese>\p{{Han}}+)|[\p{{L}}\p{{N}}].*?\b"
)
UNSPACED = r"[\p{Han}\u3001-\u303f\uff01-\uff65]"  # Chinese characters and their punctuation
BY_WORDS, BY_CHARACTERS = 0.3, 0.85  # shares of those that have a space after them; no writer has so many
_STRAY = regex.compile(rf"(?<={UNSPACED}) | (?={UNSPACED})")
# A stop after a short capitalised word, or before a small letter, marks an abbreviation.
_SENTENCE_END = regex.compile(
    r"""\s*\n\s*
    | (?<=\p{Sentence_Terminal}[\p{Pe}\p{Pf}"']*) (?<!\b\p{Lu}\p{Ll}{0,2}\.) \s+ (?!(?<=\.\s+)\p{Ll}|[\s:;=])
    | (?<=[\p{Sentence_Terminal}--\p{ASCII}]) (?=[\p{L}\p{N}])""",
    regex.VERBOSE | regex.V1,
)
_CLAUSE_END = regex.compile(r"(?<=\p{Terminal_Punctuation})(?:\s+|(?<!\p{ASCII})(?=\p{L}))|\s+\p{Pd}+\s+")


def opens_sentence(text: str, at: int) -> bool:
    return any(match.end() <= at and not _WORD.search(text, match.end(), at) for match in _SENTENCE_END.finditer(text))


def is_literal(word: str) -> bool:
    return regex.search(_LITERAL, word) is not None


def word_spans(text: str) -> list[Span]:
    spans: list[Span] = []
    for match in _WORD.finditer(text):
        lengths = map(len, rjieba.cut(match[0])) if match["chinese"] else [len(match[0])]
        spans += itertools.pairwise(itertools.accumulate(lengths, initial=match.start()))
    return spans


def words(text: str) -> list[str]:
    return [text[start:end] for start, end in word_spans(text)]


def without_stray_spaces(text: str) -> str:
    return _STRAY.sub("", text)


def joiner(texts: Iterable[str]) -> Callable[[str], str]:
    """For a file with these texts. It removes the spaces that Chinese corpora put after each word or character."""
    sample = "\n".join(itertools.islice(texts, 1000))
    share = len(regex.findall(f"{UNSPACED} ", sample)) / max(len(regex.findall(UNSPACED, sample)), 1)
    if share > BY_CHARACTERS:
        return lambda text: regex.sub(r"(?<![a-zA-Z]) | (?![a-zA-Z])", "", text)
    return without_stray_spaces if share > BY_WORDS else str


def folded_words(text: str) -> list[str]:
    """Words to compare, whatever their case or apostrophe."""
    return [word.casefold().replace("\u2019", "").replace("'", "") for word in words(text)]


def clauses(text: str) -> list[str]:
    return [clause for clause in _CLAUSE_END.split(text) if _WORD.search(clause)]


def sentence_spans(text: str, fits: Callable[[str], bool] = lambda _: True) -> list[Span]:
    """The sentences with more than literals. One that does not fit is halved until it does, or is a word, left out."""
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    edges = [start, *(edge for match in _SENTENCE_END.finditer(text, start, end) for edge in match.span()), end]
    return [piece for span in zip(edges[::2], edges[1::2], strict=True) for piece in _pieces(text, *span, fits)]


def _pieces(text: str, start: int, end: int, fits: Callable[[str], bool]) -> Iterator[Span]:
    found = [(start + first, start + last) for first, last in word_spans(text[start:end])]
    if all(is_literal(text[first:last]) for first, last in found):
        return
    if fits(text[start:end]):
        yield start, end
    elif starts := [first for first, _ in found[1:]]:
        cuts = [match.end() for match in _CLAUSE_END.finditer(text, found[0][1], starts[-1])] or starts
        cut = min(cuts, key=lambda at: abs(2 * at - start - end))
        yield from _pieces(text, start, start + len(text[start:cut].rstrip()), fits)
        yield from _pieces(text, cut, end, fits)
