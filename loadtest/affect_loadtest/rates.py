"""The search for the highest rate that meets an objective. Its state is whether each rate tried so far has met it."""

import math
from collections.abc import Mapping

LEAST_RATE = 0.25
MAX_TRIALS = 10  # while all have passed
CLOSE_ENOUGH = 1.1  # the search ends when a rate that failed is within this factor of the highest that passed


def highest_passing(passed: Mapping[float, bool]) -> float:
    """0 if none has passed."""
    return max((rate for rate, met in passed.items() if met), default=0.0)


def next_rate(passed: Mapping[float, bool], first: float) -> float | None:
    """Double or halve until one rate has passed and one has failed, then close in. None ends the search."""
    low = highest_passing(passed)
    if not (high := min((rate for rate in passed if rate > low), default=0.0)):
        return 2 * low or first if len(passed) < MAX_TRIALS else None
    if not low:
        return high / 2 if high / 2 >= LEAST_RATE else None
    return float(f"{math.sqrt(low * high):.3g}") if high > CLOSE_ENOUGH * low else None
