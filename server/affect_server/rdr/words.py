"""Words, clauses and sentences, by Unicode's rules and properties alone."""

from collections.abc import Callable, Iterator

import regex

Span = tuple[int, int]
# What a rewrite must not touch: an address, a handle, a template's field, a tag, a number with its sign and currency.
_LITERAL = (
    r"\b[\w.+-]{1,64}(?:://|@|\.\p{L}{2,}/)\S*[\w/]|\b(?:[a-z\d-]{2,64}\.){1,4}[a-z]{2,4}\b|(?<!\S)@\w+|"
    r"\{+[^{}\n]{0,64}\}+|</?\p{L}[^<>\n]{0,64}>|"
    r"(?:(?<!\S)[-+#])?\p{Sc}?\d+(?:[.,:/]\d+)*[\p{Sc}%\p{LC}]*"
)
# Emoji and emoticons count as words, since they carry affect.
_WORD = regex.compile(rf"(?w){_LITERAL}|[:;=]-?[()]+|(?=\p{{Extended_Pictographic}})\X|[\p{{L}}\p{{N}}].*?\b")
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
    return [match.span() for match in _WORD.finditer(text)]


def words(text: str) -> list[str]:
    return _WORD.findall(text)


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
    found = list(_WORD.finditer(text, start, end))
    if all(is_literal(match[0]) for match in found):
        return
    if fits(text[start:end]):
        yield start, end
    elif starts := [match.start() for match in found[1:]]:
        cuts = [match.end() for match in _CLAUSE_END.finditer(text, found[0].end(), starts[-1])] or starts
        cut = min(cuts, key=lambda at: abs(2 * at - start - end))
        yield from _pieces(text, start, start + len(text[start:cut].rstrip()), fits)
        yield from _pieces(text, cut, end, fits)
