"""The three polarities, in the order of the discriminator's logits."""

import enum

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]  # [..., polarities]


class Polarity(enum.IntEnum):
    POSITIVE = 0
    NEUTRAL = 1
    NEGATIVE = 2

    @classmethod
    def of(cls, logits: Logits) -> Polarity:
        return cls(int(logits.argmax()))

    def opposes(self, target: Polarity) -> bool:
        """Whether text of this polarity has affect that a text of the target polarity must not have."""
        return self not in (target, Polarity.NEUTRAL)

    def log_odds(self, logits: Logits) -> NDArray[np.float32]:
        """Of this polarity against the other two. Unlike a probability, it still moves when the model is sure."""
        odds: NDArray[np.float32] = logits[..., self] - np.logaddexp.reduce(np.delete(logits, self, -1), -1)
        return odds


def probabilities(logits: Logits) -> NDArray[np.float32]:
    shares: NDArray[np.float32] = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
    return shares
