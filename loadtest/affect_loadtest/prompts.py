"""Varied everyday prompts, put together from model-written parts so that they do not repeat."""

import random
from pathlib import Path

from tokenizers import Tokenizer

from affect_server.errors import AffectError
from affect_server.tables import CONTEXT_HEADINGS, read_table

WHEN = ("Yesterday", "This morning", "Last week", "On Sunday", "A while ago", "Tonight", "After lunch", "In the spring")
WHO = ("my sister", "our neighbour", "a friend from work", "my dad", "the new manager", "my roommate", "my son", "I")
WHAT = (
    "found an old guitar in the attic",
    "missed the last train home",
    "won a prize for a short story",
    "adopted a very shy cat",
    "burned the birthday cake",
    "got a job in another city",
    "lost a wallet at the market",
    "finished a long bike race",
    "planted roses along the fence",
    "had to cancel the holiday",
    "fixed the leaking roof",
    "started taking piano lessons",
)
PHRASES = ("next weekend", "a good story", "some fresh air", "worth the effort", "a cup of tea", "my best friend")
TRIES = 100


def sentence(rng: random.Random) -> str:
    return f"{rng.choice(WHEN)} {rng.choice(WHO)} {rng.choice(WHAT)}."


def read_contexts(path: Path) -> list[list[str]]:
    rows = read_table(path, {"context": (*CONTEXT_HEADINGS[:2], "text", *CONTEXT_HEADINGS[2:])})
    return [[turn for turn in row.cells["context"].split("\n") if turn.strip()] for row in rows]


def text_of_length(rng: random.Random, tokenizer: Tokenizer, token_count: int) -> str:
    """Text that is exactly `token_count` tokens when encoded with a leading space."""
    for _ in range(TRIES):
        tokens: list[int] = []
        while len(tokens) < token_count:
            tokens += tokenizer.encode(" " + sentence(rng)).ids
        text: str = tokenizer.decode(tokens[:token_count]).strip()
        if len(tokenizer.encode(" " + text)) == token_count:  # not so, if the cut came just after a space
            return text
    raise AffectError(f"found no text of {token_count} tokens for this tokenizer; choose another length")
