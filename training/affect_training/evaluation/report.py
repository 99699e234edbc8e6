"""The tests' results, alone or beside a baseline's: as JSON, as a page, and as a gate's verdict."""

import html
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from affect_training.evaluation.figures import Figure, Row, Scored

SAMPLES = 30
FALSE_ALARMS = 0.05  # of a gate, over all its figures, for a version that is just as good
STYLE = "body{font:15px sans-serif;margin:2em}td,th{padding:.25em .8em;text-align:left;border-bottom:1px solid #ddd}"
SHOWN = (
    "context",
    "text",
    "emotion",
    "content",
    "polarity",
    "strategy",
    "source_text",
    "reply",
    "label",
    "classified",
    "judged",
    "blocked",
)


@dataclass(frozen=True)
class Report:
    results: Mapping[str, Scored]
    baseline: Mapping[str, Scored]

    def as_json(self) -> dict[str, Any]:
        report: dict[str, Any] = {}
        for test, scored in self.results.items():
            report[test] = {
                name: own.as_json()
                | ({"baseline": other.as_json(), "change": own.minus(other).as_json()} if other else {})
                for name, own, other in self._figures(test)
            }
            report[test] |= {"confusion": scored.confusion} if scored.confusion else {}
        return report

    def worse(self) -> list[str]:
        """The figures that are worse than the baseline's by more than chance."""
        changes = {
            f"{test} {name}, {own.value:.3g} against {other.value:.3g}": own.minus(other)
            for test in self.results
            for name, own, other in self._figures(test)
            if other and own.better
        }
        bounds = {text: each.interval(FALSE_ALARMS / len(changes)) or [0] for text, each in changes.items()}
        return [text for text, each in changes.items() if all(each.better * bound < 0 for bound in bounds[text])]

    def page(self) -> str:
        parts = [f'<!doctype html><meta charset="utf-8"><title>affectserve evaluation</title><style>{STYLE}</style>']
        parts.append("<h1>affectserve evaluation</h1><p>In brackets: 95% intervals, by the bootstrap.")
        for test, scored in self.results.items():
            lines = [
                [name, own.count, _cell(own), *([_cell(other), _cell(own.minus(other))] if other else [])]
                for name, own, other in self._figures(test)
            ]
            headings = ["figure", "items", "value", *(["baseline", "change"] if self.baseline else [])]
            parts += [f"<h2>{test}</h2>", _table(headings, lines)]
            if scored.confusion:
                came = next(iter(scored.confusion.values()))
                lines = [[name, *counts.values()] for name, counts in scored.confusion.items()]
                parts += ["<h3>Confusion</h3>", _table(["wanted", *came], lines)]
            parts += [
                "<h3>Drawn at random</h3>",
                _samples(scored.rows, self.baseline[test].rows if self.baseline else []),
            ]
        return "\n".join(parts)

    def _figures(self, test: str) -> Iterator[tuple[str, Figure, Figure | None]]:
        others = self.baseline[test].figures if self.baseline else {}
        return ((name, own, others.get(name)) for name, own in self.results[test].figures.items() if own)


def _cell(figure: Figure) -> str:
    bounds = figure.interval()
    return f"{figure.value:.3f}" + (f" [{bounds[0]:.3f}, {bounds[1]:.3f}]" if bounds else "")


def _samples(rows: Sequence[Row], others: Sequence[Row]) -> str:
    def request(row: Row) -> str:
        return repr(
            [
                row.get(key)
                for key in ("context", "text", "emotion", "content", "polarity", "strategy", "seed", "require_content")
            ]
        )

    theirs = {request(row): row["reply"] for row in others if "reply" in row}
    drawn = random.Random(0).sample(rows, min(SAMPLES, len(rows)))
    keys = [key for key in SHOWN if any(key in row for row in drawn)]
    lines = [
        [*(row.get(key, "") for key in keys), *([theirs.get(request(row), "")] if theirs else [])] for row in drawn
    ]
    return _table([*keys, *(["baseline's reply"] if theirs else [])], lines)


def _table(headings: Iterable[object], lines: Iterable[Iterable[object]]) -> str:
    def cells(tag: str, values: Iterable[object]) -> str:
        each = (value if isinstance(value, list | tuple) else [value] for value in values)
        return "<tr>" + "".join(f"<{tag}>{'<br>'.join(html.escape(str(line)) for line in own)}" for own in each)

    return f"<table>{cells('th', headings)}{''.join(cells('td', line) for line in lines)}</table>"
