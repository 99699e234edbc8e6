"""Figures with their 95% intervals, by the bootstrap.

Figures over as many items are resampled alike. So where two versions were given the same items, their difference is
paired, and its interval is much narrower than either's own.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import regex
from numpy.typing import ArrayLike, NDArray
from sacrebleu import BLEU

from affect_server.rdr.words import UNSPACED

DRAWS = 2000
Sums = NDArray[np.float64]
Row = dict[str, Any]


class Better(enum.IntEnum):
    LOWER = -1
    NEITHER = 0  # a gate leaves it out
    HIGHER = 1


@dataclass(frozen=True)
class Figure:
    value: float
    count: int
    better: Better = Better.NEITHER
    draws: NDArray[np.float64] | None = None

    def interval(self, tail: float = 0.025) -> list[float] | None:
        return None if self.draws is None else np.quantile(self.draws, [tail, 1 - tail]).round(4).tolist()

    def minus(self, other: Figure) -> Figure:
        draws = None if self.draws is None or other.draws is None else self.draws - other.draws
        return Figure(self.value - other.value, min(self.count, other.count), self.better, draws)

    def as_json(self) -> dict[str, Any]:
        return {"value": round(self.value, 4), "interval": self.interval(), "count": self.count}


@dataclass(frozen=True)
class Scored:
    """A test's result. A figure is None if it had no items."""

    figures: dict[str, Figure | None]
    rows: list[Row] = field(default_factory=list)
    confusion: dict[str, dict[str, int]] = field(default_factory=dict)  # by what was wanted, and then what came


def of_sums(items: ArrayLike, formula: Callable[[Sums], float], better: Better) -> Figure | None:
    """`items` has a row of numbers for each. The figure is a formula of the columns' sums."""
    if not len(table := np.asarray(items, np.float64)):
        return None
    rng, count = np.random.default_rng(len(table)), len(table)
    draws = [formula(table[rng.integers(count, size=count)].sum(0)) for _ in range(DRAWS)]
    return Figure(float(formula(table.sum(0))), count, better, np.array(draws))


def ratio(pairs: Iterable[tuple[float, float]], better: Better = Better.HIGHER) -> Figure | None:
    return of_sums(list(pairs), lambda sums: sums[0] / (sums[1] or 1), better)


def mean(values: Iterable[float], better: Better = Better.HIGHER) -> Figure | None:
    return ratio(((value, 1) for value in values), better)


def perplexity(surprisals: Iterable[tuple[float, int]]) -> Figure | None:
    """From each text's nats and its number of tokens."""
    return of_sums(list(surprisals), lambda sums: np.exp(sums[0] / (sums[1] or 1)), Better.LOWER)


def by_group(items: ArrayLike, sizes: Sequence[int]) -> Sums:
    """The sums of runs of items, such as a dialogue's turns, that are too alike to be resampled apart."""
    return np.add.reduceat(np.asarray(items, np.float64), np.cumsum([0, *sizes[:-1]]))


def macro_f1(truth: Sequence[str], guesses: Sequence[str], sizes: Sequence[int]) -> Figure | None:
    """Over the classes that the truth has."""
    right, given = (np.array(each)[:, None] == np.unique(truth) for each in (truth, guesses))
    items = np.stack([2 * (right & given), right.astype(int) + given], 1)
    return of_sums(by_group(items, sizes), lambda sums: (sums[0] / sums[1].clip(min=1)).mean(), Better.HIGHER)


def bleu_counts(texts: Sequence[str], references: Sequence[Sequence[str]]) -> NDArray[np.float64]:
    """For `bleu_of`: sacreBLEU's counts, in lower case. Chinese goes by characters."""
    scorer = BLEU(lowercase=True, effective_order=True, tokenize="zh" if _chinese(references) else "13a")
    scores = map(scorer.sentence_score, texts, references, strict=True)
    return np.array([[*each.counts, *each.totals, each.sys_len, each.ref_len] for each in scores], np.float64)


def bleu_of(sums: Sums, order: int = 4) -> float:
    counts = [int(each) for each in sums]
    return BLEU.compute_bleu(counts[:order], counts[4 : 4 + order], counts[8], counts[9], max_ngram_order=order).score


def confusion(wanted: Sequence[str], came: Sequence[str]) -> dict[str, dict[str, int]]:
    table = {name: dict.fromkeys([*wanted, *came], 0) for name in dict.fromkeys(wanted)}
    for name, other in zip(wanted, came, strict=True):
        table[name][other] += 1
    return table


def _chinese(references: Sequence[Sequence[str]]) -> bool:
    return 2 * sum(regex.search(UNSPACED, own[0]) is not None for own in references) > len(references)
