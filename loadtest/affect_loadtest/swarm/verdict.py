"""Holds a finished run to its objectives."""

from typing import Any

from affect_loadtest.scenario import ALL, Scenario


def summarise(scenario: Scenario, stats: Any, problems: list[str]) -> dict[str, Any]:
    """Each row's figures, and all that was missed."""
    rows = {entry.name: entry for entry in stats.entries.values() if entry.num_requests}
    rows |= {ALL: stats.total} if stats.total.num_requests else {}
    missed = list(problems) if ALL in rows else [*problems, "no call was made"]
    if stats.total.fail_ratio > scenario.max_failure_share:
        missed.append(f"{stats.total.fail_ratio:.2%} of calls failed; the limit is {scenario.max_failure_share:.2%}")
    for row, percentile, limit_ms in scenario.limits():
        if row not in rows:
            missed.append(f"{row} was never measured")
        elif (ms := rows[row].get_response_time_percentile(percentile / 100)) > limit_ms:
            missed.append(f"{row} p{percentile:g} is {ms:.0f} ms; the limit is {limit_ms:g}")
    figures = [
        {
            "row": name,
            "count": entry.num_requests,
            "failures": entry.num_failures,
            "per_second": round(entry.total_rps, 2),
        }
        | {f"p{each}_ms": round(entry.get_response_time_percentile(each / 100)) for each in (50, 95, 99)}
        for name, entry in rows.items()
    ]
    return {"rows": figures, "missed": missed}
