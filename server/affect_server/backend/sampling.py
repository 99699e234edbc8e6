"""Exact sampling from one row of logits, without sorting the vocabulary."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from affect_server.step import Knob

GREEDY_BELOW = 1e-4
GREEDY_DOUBT = 0.5  # at this temperature, a drafter's odds for its best token tell how often that is the model's best
_MIXERS = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


def sample(logits: NDArray[np.float32], knobs: Sequence[float], seed: int, reply: list[int], banned: list[int]) -> int:
    """The token after `reply`. Applies the penalty, temperature, top-k and top-p in that order. Overwrites `logits`."""
    if knobs[Knob.REPETITION_PENALTY] != 1 and reply:
        # The usual rule, on centred logits: their mean over the vocabulary is 0.
        said, penalty = logits[reply], np.float32(knobs[Knob.REPETITION_PENALTY])
        logits[reply] = np.where(said > 0, said / penalty, said * penalty)
    if banned:
        logits[banned] = -np.inf
    if knobs[Knob.TEMPERATURE] < GREEDY_BELOW:
        return _best(logits)
    runners, speeds = _race(logits, knobs, seed, len(reply))
    return int(runners[speeds.argmax()])


def guess(
    logits: NDArray[np.float32], knobs: Sequence[float], seed: int, index: int, tokens: NDArray[np.intp]
) -> tuple[int, float]:
    """From a drafter's logits for `tokens`: the reply's token number `index`, and about how likely that is right.

    The wider its lead in the race, the less the drafter's errors matter.
    """
    if knobs[Knob.TEMPERATURE] < GREEDY_BELOW:
        runners, speeds = tokens, _weights(logits, GREEDY_DOUBT).astype(np.float64)
    else:
        runners, speeds = _race(logits, knobs, seed, index, tokens)
    winner = speeds.argmax()
    return int(runners[winner]), float(speeds[winner] / speeds.sum())


def log_probability(logits: NDArray[np.float32], tokens: list[int]) -> float:
    """Of the tokens together, each under its own row of logits. Overwrites `logits`."""
    total = 0.0
    for row, token in zip(logits, tokens, strict=True):
        row -= row.max()
        own = float(row[token])
        with np.errstate(under="ignore"):
            total += own - float(np.log(np.exp(row, out=row).sum()))
    return total


def _best(logits: NDArray[np.float32]) -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ValueError("the model's output is not finite")
    return best


def _weights(logits: NDArray[np.float32], temperature: float) -> NDArray[np.float32]:
    """In place. The greatest is 1."""
    logits -= logits[_best(logits)]
    logits *= np.float32(1 / temperature)
    with np.errstate(under="ignore"):
        return np.exp(logits, out=logits)


def _race(
    logits: NDArray[np.float32], knobs: Sequence[float], seed: int, index: int, tokens: NDArray[np.intp] | None = None
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The candidates for token number `index` and their speeds; the fastest is the draw.

    Each runs against its own exponential noise, which depends on the seed, the index and the token alone. So batching
    cannot change the winner, and a drafter with nearly the right odds usually names it.
    """
    weights = _weights(logits, knobs[Knob.TEMPERATURE])
    kept = _candidates(weights, int(knobs[Knob.TOP_K]), knobs[Knob.TOP_P])
    runners = kept if tokens is None else tokens[kept]
    return runners, weights[kept] / _noise(seed, index, runners)


def _noise(seed: int, index: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """Exponential variates from SplitMix64, at each token's place in a stream keyed by the seed and index."""
    key = int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest())
    bits = tokens.astype(np.uint64) * _STRIDE + np.uint64(key)
    for shift, factor in _MIXERS:
        bits ^= bits >> shift
        bits *= factor
    return -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)


def _candidates(weights: NDArray[np.float32], top_k: int, top_p: float) -> NDArray[np.intp]:
    """The places that top-k and then top-p keep. The greatest weight is 1."""
    if 0 < top_k < len(weights):
        kept = np.argpartition(weights, -top_k)[-top_k:]
        wanted = top_p * float(weights[kept].sum())
    elif top_p >= 1:
        return np.arange(len(weights))
    else:
        # Lower a threshold until the tokens above it hold the nucleus. Usually a few dozen need sorting.
        wanted = top_p * float(weights.sum())
        for threshold in (2e-3, 1e-4, 1e-6, 0.0):
            [kept] = (weights > threshold).nonzero()
            if weights[kept].sum() >= wanted:
                break
    kept = kept[(-weights[kept]).argsort(kind="stable")]
    return kept[: weights[kept].cumsum(dtype=np.float64).searchsorted(wanted) + 1]
