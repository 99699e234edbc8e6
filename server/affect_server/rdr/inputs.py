"""How text becomes input for the encoders and matchers. Training and serving both use this module.

    text       [CLS] text [SEP]
    dialogue   [CLS] [SEP] last turn [SEP] the turn before [SEP] ...

One encoder reads both, and tells a dialogue by its early [SEP]. Rows are filled up with `PADDING`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from affect_server.errors import AffectError, InvalidRequestError

PADDING = -1
MAX_TEXT_TOKENS = 256
MAX_TEXT_CHARACTERS = 4096  # longer text is refused without being tokenised
DIALOGUE_TOKENS = 96  # older turns join the last one while all fit in this
MATCHER_TURNS = 4
MATCHER_TOKENS = 32
SCREENED_TOKENS = 62  # the screener reads a longer text in windows of this size

Tokens = list[int]


class InputEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Changes `tokenizer` to cut nothing, and to read special-token text as plain text."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        self.tokenizer = tokenizer
        marks = tokenizer.encode("").ids
        if len(marks) != 2:
            raise AffectError("the tokenizer must put one mark before a text and one after it, as BERT's does")
        self._opening, self._closing = marks

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text's own tokens, with white space folded."""
        folded = [" ".join(text.split()) for text in texts]
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(folded, add_special_tokens=False)]

    def checked(self, texts: Sequence[str], name: Callable[[int], str]) -> list[Tokens]:
        """`encode`, but raises `InvalidRequestError` for a text that is blank or too long, which `name` names."""
        for at, text in enumerate(texts):
            if len(text) > MAX_TEXT_CHARACTERS:
                raise InvalidRequestError(
                    f"{name(at)} must be at most {MAX_TEXT_TOKENS} tokens and {MAX_TEXT_CHARACTERS} characters; "
                    f"got {len(text)} characters"
                )
            if not text.strip():
                raise InvalidRequestError(f"{name(at)} must have at least 1 word; it is blank")
        encoded = self.encode(texts)
        for at, tokens in enumerate(encoded):
            if len(tokens) > MAX_TEXT_TOKENS:
                raise InvalidRequestError(f"{name(at)} must be at most {MAX_TEXT_TOKENS} tokens; got {len(tokens)}")
        return encoded

    def checked_turns(self, turns: Sequence[str], name: str) -> Sequence[Tokens]:
        """The turns of a dialogue that are read. Older ones are not looked at."""
        if not turns:
            raise InvalidRequestError(f"{name} must have at least 1 turn; got none")
        kept = self.checked(turns[-1:], lambda _: f"{name}[{len(turns) - 1}], the last turn,")
        for at in reversed(range(len(turns) - 1)):
            if len(turns[at]) > MAX_TEXT_CHARACTERS:
                break
            longer = self.encode([turns[at]]) + kept
            if len(recent_turns(longer)) < len(longer):
                break
            if not turns[at].strip():
                raise InvalidRequestError(f"{name}[{at}] must have at least 1 word; it is blank")
            kept = longer
        return kept

    def text_row(self, tokens: Tokens) -> Tokens:
        return [self._opening, *tokens, self._closing]

    def dialogue_row(self, turns: Sequence[Tokens]) -> Tokens:
        kept = reversed(recent_turns(turns))
        return [self._opening, self._closing, *(token for turn in kept for token in (*turn, self._closing))]


def recent_turns(turns: Sequence[Tokens]) -> Sequence[Tokens]:
    """The last turn, and those before it that fit."""
    first, used = len(turns) - 1, len(turns[-1])
    while first and (used := used + len(turns[first - 1]) + 1) <= DIALOGUE_TOKENS:
        first -= 1
    return turns[first:]


def padded(rows: Sequence[Tokens], width: int | None = None) -> NDArray[np.int32]:
    """[rows, width]"""
    array = np.full((len(rows), width or max(map(len, rows))), PADDING, np.int32)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


def matcher_rows(turns: Sequence[Tokens], replies: Sequence[Tokens]) -> NDArray[np.int32]:
    """[replies, `MATCHER_TURNS` + 1, `MATCHER_TOKENS`]: the starts of the last turns, and then of the reply."""
    starts = [tokens[:MATCHER_TOKENS] for tokens in (*[[]] * MATCHER_TURNS, *turns)[-MATCHER_TURNS:]]
    rows = [row for reply in replies for row in (*starts, reply[:MATCHER_TOKENS])]
    return padded(rows, MATCHER_TOKENS).reshape(len(replies), -1, MATCHER_TOKENS)
