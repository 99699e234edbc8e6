"""The tensors of one step, as the orchestrator sends them and the decoder backend reads them.

    sequences   int64 [sequences, `Field`]     one row for each reply in the step
    tokens      int32 [tokens, `Column`]       their token rows, packed in the same order
    sampling    fp64  [sequences, `Knob`]

A sequence at position 0 brings its condition and all its tokens (prefill). Later it brings its newest token and any
drafts, which are guesses at the tokens after it (decode). With no tokens, it is released.

The answer is `next_sequences`, the same rows with their results filled in, and `next_tokens`. A row of that holds the
sampled tokens, one more than the drafts that proved right, and then the drafts proposed for the next step.
A prefill that is `SCORING` also gets the log-probability of the reply tokens that it brought.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_DRAFTS = 4
UNIT = 2**20  # a fraction in `sequences` is a count of so many to 1


class Field(enum.IntEnum):
    ID = 0
    POSITION = 1  # in the dialogue, of the first token brought
    TOKEN_COUNT = 2  # dialogue tokens brought, drafts included
    DRAFT_COUNT = 3
    CONDITION_COUNT = 4  # the same at every step, though the rows come only at position 0
    REPLY_START = 5  # the position of the reply's first token
    MIN_TOKENS = 6  # a reply shorter than this cannot end
    SEED = 7
    DRAFTS_WANTED = 8
    EXTRA_CONTROL = 9  # the control strength less 1
    SCORING = 10
    MAX_DIALOGUE = 11  # the sender's limits, which size the cache's slots
    MAX_CONDITION = 12
    STATUS = 13  # this and the rest are results
    SAMPLED_COUNT = 14
    PROPOSED_COUNT = 15
    LOG_PROBABILITY = 16


class Knob(enum.IntEnum):
    TEMPERATURE = 0
    TOP_P = 1
    TOP_K = 2
    REPETITION_PENALTY = 3


class Status(enum.IntEnum):
    """Once a part has set a status other than `OK`, later parts drop the sequence."""

    OK = 0
    MISS = 1  # the cache does not reach the position; prefill again
    FULL = 2  # the cache has no free slot; try again later


@dataclass(frozen=True)
class Step:
    sequences: NDArray[np.int64]
    tokens: NDArray[np.int32]
    sampling: NDArray[np.float64]


class Result(NamedTuple):
    status: int
    sampled: list[int]
    proposed: list[int]
    log_probability: float = 0.0


def read_results(sequences: NDArray[np.int64], tokens: NDArray[np.int32]) -> list[Result]:
    return [
        Result(status, row[:sampled], row[sampled : sampled + proposed], score / UNIT)
        for (status, sampled, proposed, score), row in zip(
            sequences[:, Field.STATUS :].tolist(), tokens.tolist(), strict=True
        )
    ]
