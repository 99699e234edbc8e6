"""How a dialogue and its condition become model input. Training and serving both use this module.

    dialogue    <|endoftext|> turn \\n turn \\n reply \\n
    condition   <|endoftext|> content  emotion sentence

Each token is a row of `Column`s. Besides the token, a row tells the ECC-layer how much of the requested content the
reply has said (`Role`) and which token would carry it on (the cue). The layer learns what to make of both; nothing
is forced.
"""

import enum
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from affect_server.errors import AffectError

if TYPE_CHECKING:  # Triton's processes use the columns, and need no tokenizer
    from tokenizers import Tokenizer

Row = tuple[int, int, int, int, int]
MAX_CHARACTERS_PER_TOKEN = 32  # text beyond this many times a limit counts as too long without being tokenised


class Column(enum.IntEnum):
    TOKEN = 0
    POSITION = 1
    ROLE = 2
    CUE = 3
    EMOTION = 4  # 0 for none, else 1 + the emotion's index in the model's list


class Role(enum.IntEnum):
    """What a token is to the ECC-layer. It changes the states of `FREE` and later roles only."""

    CONTENT = 0  # in the condition
    SENTENCE = 1  # in the condition: the emotion's sentence, or the opening token
    CONTEXT = 2
    FREE = 3  # no content was requested
    PENDING = 4
    SAYING = 5
    SAID = 6


def fold_label(text: str) -> str:
    """An emotion's or a polarity's name, whatever its case, spacing or final stop."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().strip().rstrip(".").split())


@dataclass(frozen=True)
class Prompt:
    """Token ids of a request. `context` ends with the separator after which the reply starts."""

    context: tuple[int, ...]
    content: tuple[int, ...] = ()
    sentence: tuple[int, ...] = ()
    emotion: int = 0

    def condition_rows(self) -> list[Row]:
        """The condition, which LM_A encodes apart from the dialogue. Empty when there is none."""
        if not self.content and not self.sentence:
            return []
        tokens = self.context[:1] + self.content + self.sentence
        return [
            (token, at, Role.CONTENT if 1 <= at <= len(self.content) else Role.SENTENCE, token, 0)
            for at, token in enumerate(tokens)
        ]

    def dialogue_rows(self, reply: Sequence[int], start: int = 0) -> list[Row]:
        """The context and then `reply`, from position `start` on."""
        last = len(self.context) - 1
        rows: list[Row] = [(self.context[at], at, Role.CONTEXT, 0, 0) for at in range(start, last)]
        first = max(start - last, 0)
        for count, said in enumerate(self.progress(reply)[first:], first):
            token = reply[count - 1] if count else self.context[last]
            if not self.content:
                role, cue = Role.FREE, 0
            elif said == len(self.content):
                role, cue = Role.SAID, 0
            else:
                role, cue = Role.SAYING if said else Role.PENDING, self.content[said]
            rows.append((token, last + count, role, cue, self.emotion))
        return rows

    def progress(self, reply: Sequence[int]) -> list[int]:
        """For each prefix of `reply`, how many content tokens it ends with; all of them once it has said them."""
        progress, said = [0], 0
        for end, _ in enumerate(reply, 1):
            if said < len(self.content):
                said += 1
                while said and tuple(reply[end - said : end]) != self.content[:said]:
                    said -= 1
            progress.append(said)
        return progress


class PromptEncoder:
    """Tokenises turns and conditions for a byte-level BPE tokenizer such as GPT-2's."""

    def __init__(self, tokenizer: "Tokenizer", emotions: dict[str, str]) -> None:
        """`emotions` maps each name to its sentence. Changes `tokenizer` to read special-token text as plain text."""
        tokenizer.encode_special_tokens = True
        self.tokenizer = tokenizer
        self.emotions = list(emotions)
        self._sentences = [self.encode(sentence) for sentence in emotions.values()]
        opening = tokenizer.token_to_id("<|endoftext|>")
        if opening is None:
            raise AffectError("the tokenizer has no <|endoftext|>; it must be a byte-level BPE like GPT-2's")
        self.opening = opening
        self.separator: int = tokenizer.encode("\n", add_special_tokens=False).ids[0]

    def encode(self, text: str) -> tuple[int, ...]:
        """Tokens of one turn or phrase.

        White space is folded, so text cannot fake a turn break. The leading space gives a phrase the same tokens at
        the start of a reply as in its middle.
        """
        words = text.split()
        return tuple(self.tokenizer.encode(" " + " ".join(words), add_special_tokens=False).ids) if words else ()

    def encode_phrase(self, text: str) -> tuple[int, ...]:
        """Tokens of requested content. Chinese has no space before a word in mid-reply."""
        if not unicodedata.name(text.lstrip()[:1] or " ", "").startswith("CJK"):
            return self.encode(text)
        return tuple(self.tokenizer.encode(" ".join(text.split()), add_special_tokens=False).ids)

    def join(self, turns: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """A dialogue made of encoded turns."""
        return (self.opening, *(token for turn in turns for token in (*turn, self.separator)))

    def fit(self, turns: Sequence[str], max_tokens: int) -> list[tuple[int, ...]]:
        """Encode the newest turns that `join` fits into `max_tokens`, oldest first. Older ones are not read."""
        kept, room = [], max_tokens - 1
        for turn in reversed(turns):
            if len(turn) > MAX_CHARACTERS_PER_TOKEN * max_tokens:
                break
            tokens = self.encode(turn)
            room -= len(tokens) + 1
            if room < 0:
                break
            kept.append(tokens)
        return kept[::-1]

    def max_condition_tokens(self, max_content_tokens: int) -> int:
        return 1 + max_content_tokens + max(map(len, self._sentences), default=0)

    def prompt(self, turns: Sequence[Sequence[int]], content: Sequence[int] = (), emotion: str | None = None) -> Prompt:
        if emotion is None:
            return Prompt(self.join(turns), tuple(content))
        index = self.emotions.index(emotion)
        return Prompt(self.join(turns), tuple(content), self._sentences[index], index + 1)
