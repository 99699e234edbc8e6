"""Rates as reports give them."""

import math
from collections.abc import Sequence


def rate(hits: Sequence[bool]) -> dict[str, float]:
    """The share of hits, with half the width of its 95% interval."""
    share = sum(hits) / len(hits)
    return {
        "rate": round(share, 3),
        "margin": round(1.96 * math.sqrt(share * (1 - share) / len(hits)), 3),
        "count": len(hits),
    }
