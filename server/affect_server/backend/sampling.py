"""Exact sampling without sorting the vocabulary: a row at a time for a CPU, or all rows at once for a GPU."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.runner import Array
from affect_server.step import Knob

GREEDY_BELOW = 1e-4
LEAST_TOP_P = 1e-9  # a GPU rounds the tiniest to 0, and no token would be inside that
GREEDY_DOUBT = 0.5  # at this temperature, a drafter's odds for its best token tell how often that is the model's best
_MIXERS = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


class Draw(NamedTuple):
    """The token that is wanted after `reply`."""

    knobs: Sequence[float]
    seed: int
    reply: list[int]
    banned: list[int]


def sample(logits: NDArray[np.float32], draw: Draw) -> int:
    """Applies the penalty, temperature, top-k and top-p in that order. Overwrites `logits`."""
    _restrict(np, logits[None], [draw])
    if draw.knobs[Knob.TEMPERATURE] < GREEDY_BELOW:
        return _best(logits)
    runners, speeds = _race(logits, draw.knobs, draw.seed, len(draw.reply))
    return int(runners[speeds.argmax()])


def sample_together(xp: Any, logits: Array, draws: Sequence[Draw]) -> list[int]:
    """What `sample` gives for each row, in a few operations on all of them, with the array library `xp`.

    The whole vocabulary races. If the winner is outside the nucleus, so is every token that is no likelier, and the
    others race on.
    """
    _restrict(xp, logits, draws)
    knobs = np.array([draw.knobs for draw in draws], np.float32)
    greedy = knobs[:, Knob.TEMPERATURE] < GREEDY_BELOW
    knobs[greedy] = 1.0
    knobs[:, Knob.TOP_P] = knobs[:, Knob.TOP_P].clip(LEAST_TOP_P)
    temperatures, top_ps = xp.asarray(knobs.T[[Knob.TEMPERATURE, Knob.TOP_P], :, None])
    weights = xp.exp((logits - logits.max(1, keepdims=True)) / temperatures)
    totals = weights.sum(1, keepdims=True)
    if not xp.isfinite(totals).all():
        raise ValueError("the model's output is not finite")
    top_ks = knobs[:, Knob.TOP_K].astype(int)
    if len(capped := ((top_ks > 0) & (top_ks < logits.shape[1]) & ~greedy).nonzero()[0]):
        weights[capped] *= weights[capped] >= xp.sort(weights[capped])[np.arange(len(capped)), -top_ks[capped], None]
        totals = weights.sum(1, keepdims=True)
    keys = xp.asarray(np.array([[_key(draw.seed, len(draw.reply))] for draw in draws], np.uint64))
    speeds = weights / _noise(keys, xp.arange(logits.shape[1]))
    if greedy.any():
        speeds[greedy.nonzero()[0]] = weights[greedy.nonzero()[0]]
    wanted = xp.where(top_ps < 1, top_ps * totals, np.inf)
    while True:
        winners = speeds.argmax(1)
        likelier = weights > xp.take_along_axis(weights, winners[:, None], 1)
        inside = (weights * likelier).sum(1, keepdims=True) < wanted
        if inside.all():
            return winners.tolist()
        speeds *= likelier | inside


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


def log_probability(logits: Array, tokens: list[int]) -> float:
    """Of the tokens together, each under its own row of logits. Overwrites `logits`."""
    logits -= logits.max(1, keepdims=True)
    own = float(logits[np.arange(len(tokens)), np.array(tokens)].sum())
    with np.errstate(under="ignore"):
        return own - float(np.log(np.exp(logits, out=logits).sum(1)).sum())


def _restrict(xp: Any, logits: Array, draws: Sequence[Draw]) -> None:
    """The repetition penalty is the usual rule, on centred logits: their mean over the vocabulary is 0."""
    penalties = [draw.knobs[Knob.REPETITION_PENALTY] for draw in draws]
    if said := [(at, token) for at, draw in enumerate(draws) if penalties[at] != 1 for token in set(draw.reply)]:
        places, factors = tuple(np.array(said).T), xp.asarray([penalties[at] for at, _ in said], np.float32)
        before = logits[places]
        logits[places] = xp.where(before > 0, before / factors, before * factors)
    if banned := [(at, token) for at, draw in enumerate(draws) for token in draw.banned]:
        logits[tuple(np.array(banned).T)] = -np.inf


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
    return runners, weights[kept] / _noise(np.uint64(_key(seed, index)), runners)


def _key(seed: int, index: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest())


def _noise(keys: Any, tokens: Array) -> Array:
    """Exponential variates from SplitMix64, at each token's place in the stream of each key."""
    bits = tokens.astype(np.uint64) * _STRIDE + keys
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
