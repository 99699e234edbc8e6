"""A load test's reports: one CSV and one HTML page for all its runs, with a plot of latency against throughput."""

import csv
import html
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from affect_loadtest.scenario import ALL

COLUMNS = ("run", "met", "row", "count", "failures", "per_second", "p50_ms", "p95_ms", "p99_ms")
PERCENTILES = (50, 95, 99)
STYLE = "body{font:15px sans-serif;margin:2em}td,th{padding:.2em .8em;text-align:right}"


class Run(NamedTuple):
    name: str
    folder: Path  # with Locust's own reports
    rows: list[dict[str, Any]]
    missed: list[str]


def write_report(folder: Path, runs: Sequence[Run]) -> None:
    with (folder / "report.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows({"run": run.name, "met": not run.missed, **row} for run in runs for row in run.rows)
    page = ['<!doctype html><meta charset="utf-8"><title>affectserve load test</title>', f"<style>{STYLE}</style>"]
    page += ["<h1>affectserve load test</h1>", _plot(runs)]
    for run in runs:
        table = [COLUMNS[2:], *([row[name] for name in COLUMNS[2:]] for row in run.rows)]
        cells = "".join(f"<tr>{''.join(f'<td>{html.escape(str(cell))}' for cell in row)}" for row in table)
        verdict = html.escape(f"Missed: {'; '.join(run.missed)}." if run.missed else "It met its objectives.")
        page.append(f'<h2><a href="{run.name}/locust.html">{run.name}</a></h2><p>{verdict}<table>{cells}</table>')
    (folder / "report.html").write_text("\n".join(page), encoding="utf-8")


def _plot(runs: Sequence[Run]) -> str:
    """A point for each run of a sweep, or else for each second of the one run."""
    points = sorted(_totals(runs) if len(runs) > 1 else _seconds(runs[0]))
    figure, svg = Figure((7, 4), layout="constrained"), io.StringIO()
    axes = figure.subplots()
    for at, percentile in enumerate(PERCENTILES, 1):
        axes.plot(
            [each[0] for each in points], [each[at] for each in points], "o", label=f"p{percentile}", markersize=4
        )
    axes.set(xlabel="Calls that succeeded, a second", ylabel="Latency of all calls, ms", xlim=(0, None), ylim=(0, None))
    axes.legend()
    figure.savefig(svg, format="svg", metadata={"Creator": None, "Date": None})
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _totals(runs: Sequence[Run]) -> list[tuple[float, ...]]:
    return [
        (row["per_second"] * (1 - row["failures"] / row["count"]), *(row[f"p{each}_ms"] for each in PERCENTILES))
        for run in runs
        for row in run.rows
        if row["row"] == ALL
    ]


def _seconds(run: Run) -> list[tuple[float, ...]]:
    with (run.folder / "locust_stats_history.csv").open(newline="") as file:
        return [
            (float(row["Requests/s"]) - float(row["Failures/s"]), *(float(row[f"{each}%"]) for each in PERCENTILES))
            for row in csv.DictReader(file)
            if row["Name"] == ALL and float(row["Requests/s"]) and row["50%"] != "N/A"
        ]
