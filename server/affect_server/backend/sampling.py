"""Exact sampling from one row of logits, without sorting the vocabulary."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from affect_server.step import Knob

GREEDY_BELOW = 1e-4


def sample(logits: NDArray[np.float32], knobs: Sequence[float], reply: list[int], end_tokens: list[int]) -> int:
    """Apply the repetition penalty, temperature, top-k and top-p in that order, then draw. Overwrites `logits`."""
    if knobs[Knob.REPETITION_PENALTY] != 1 and reply:
        # The usual rule, on centred logits: their mean over the vocabulary is 0.
        said, penalty = logits[reply], np.float32(knobs[Knob.REPETITION_PENALTY])
        logits[reply] = np.where(said > 0, said / penalty, said * penalty)
    if not knobs[Knob.MAY_END]:
        logits[end_tokens] = -np.inf
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ValueError("the model's output is not finite")
    if knobs[Knob.TEMPERATURE] < GREEDY_BELOW:
        return best

    logits -= logits[best]
    logits *= np.float32(1 / knobs[Knob.TEMPERATURE])
    weights = np.exp(np.maximum(logits, -80, out=logits), out=logits)  # below -87, exp leaves its fast path
    if not knobs[Knob.MAY_END]:
        weights[end_tokens] = 0
    tokens = _candidates(weights, int(knobs[Knob.TOP_K]), knobs[Knob.TOP_P])
    cumulative = weights[tokens].cumsum(dtype=np.float64)
    return int(tokens[cumulative.searchsorted(knobs[Knob.DRAW] * cumulative[-1], "right")])


def _candidates(weights: NDArray[np.float32], top_k: int, top_p: float) -> NDArray[np.intp]:
    """The tokens that top-k and then top-p keep. The greatest weight is 1."""
    if 0 < top_k < len(weights):
        tokens = np.argpartition(weights, -top_k)[-top_k:]
        wanted = top_p * float(weights[tokens].sum())
    elif top_p >= 1:
        return np.arange(len(weights))
    else:
        # Lower a threshold until the tokens above it hold the nucleus. Usually a few dozen need sorting.
        wanted = top_p * float(weights.sum())
        for threshold in (1e-2, 1e-3, 1e-4, 1e-6, 0.0):
            tokens = np.flatnonzero(weights > threshold)
            if weights[tokens].sum() >= wanted:
                break
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    return tokens[: weights[tokens].cumsum(dtype=np.float64).searchsorted(wanted) + 1]
