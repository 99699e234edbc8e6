"""The tensors of one step, as the orchestrator sends them and the decoder backend reads them.

    sequences   int64 [sequences, `Field`]     one row for each reply in the step
    tokens      int32 [tokens, `Column`]       their token rows, packed in the same order
    sampling    fp32  [sequences, `Knob`]

A sequence at position 0 brings its condition and its whole context (prefill). Later it brings one token (decode). With
no tokens, it is released. The answer is `sequences` again, with `STATUS` and `NEXT_TOKEN` filled in.
"""

import enum
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


class Field(enum.IntEnum):
    ID = 0
    POSITION = 1  # in the dialogue, of the first token brought
    TOKEN_COUNT = 2  # dialogue tokens brought
    CONDITION_COUNT = 3  # the same at every step, though the rows come only at position 0
    MAX_DIALOGUE = 4  # the sender's limits, which size the cache's slots
    MAX_CONDITION = 5
    STATUS = 6
    NEXT_TOKEN = 7


class Knob(enum.IntEnum):
    TEMPERATURE = 0
    TOP_P = 1
    TOP_K = 2
    REPETITION_PENALTY = 3
    MAY_END = 4  # 0 rules out the tokens that end a reply
    DRAW = 5  # uniform in [0, 1); the only randomness


class Status(enum.IntEnum):
    """Once a part has set a status other than `OK`, later parts drop the sequence."""

    OK = 0
    MISS = 1  # the cache does not reach the position; prefill again
    FULL = 2  # the cache has no free slot; try again later


@dataclass(frozen=True)
class Step:
    sequences: NDArray[np.int64]
    tokens: NDArray[np.int32]
    sampling: NDArray[np.float32]
