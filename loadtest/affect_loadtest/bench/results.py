"""The benchmark's figures, as Markdown tables and as plots."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from affect_loadtest.bench.generation import OBJECTIVE_S, PERCENTILE, highest_rate
from affect_loadtest.bench.jobs import OURS

Times = dict[str, dict[str, float]]  # milliseconds, by work and then by system


@dataclass
class Results:
    model: str
    batches: Times = field(default_factory=dict)
    arrivals: dict[str, dict[float, float]] = field(default_factory=dict)  # by system and rate, the percentile in s
    retrieval: Times = field(default_factory=dict)
    scaling: Times = field(default_factory=dict)
    footprint: dict[str, float] = field(default_factory=dict)

    def markdown(self) -> str:
        return "\n\n".join([self.model, *self._tables()])

    def plot(self, folder: Path) -> None:
        if self.batches:
            figure = Figure((8, 3.5), layout="constrained")
            axes, systems = figure.subplots(), list(_best(next(iter(self.batches.values()))))
            for at, system in enumerate(systems):
                speeds = [times[OURS] / _best(times)[system] for times in self.batches.values()]
                width = 0.8 / len(systems)
                axes.bar([row - 0.4 + (at + 0.5) * width for row in range(len(speeds))], speeds, width, label=system)
            axes.set_xticks(range(len(self.batches)), [work.replace(", ", "\n") for work in self.batches])
            axes.set(ylabel=f"Speed, as a share of {OURS}'s")
            figure.legend(loc="outside upper center", ncols=len(systems))
            figure.savefig(folder / "batches.png")
        if self.arrivals:
            figure = Figure((8, 3.5), layout="constrained")
            axes = figure.subplots()
            for system, tried in self.arrivals.items():
                axes.plot(*zip(*sorted(tried.items()), strict=True), "o-", label=system, markersize=4)
            axes.axhline(OBJECTIVE_S, color="grey", linestyle=":")
            axes.set(xlabel="Arrivals a second", ylabel=f"p{PERCENTILE}, s", xlim=(0, None), ylim=(0, None))
            figure.legend(loc="outside right upper")
            figure.savefig(folder / "arrivals.png")

    def _tables(self) -> Iterator[str]:
        if self.batches:
            yield _comparison("Ms until the last reply is done", self.batches)
        if self.arrivals:
            rates = {system: highest_rate(tried) for system, tried in self.arrivals.items()}
            rows = [(name, f"{rate:.2f}", f"{rates[OURS] / rate:.2f}" if rate else "") for name, rate in rates.items()]
            yield _table(["Random arrivals", f"Most a second, p{PERCENTILE} under {OBJECTIVE_S:g} s", "Speed-up"], rows)
        if self.retrieval:
            yield _comparison("Ms for each call", self.retrieval)
        if self.scaling:
            sizes = list(next(iter(self.scaling.values())))
            growth = [
                [work, f"{times[sizes[0]]:.0f} ms", *(f"{times[size] / times[sizes[0]]:.1f}x" for size in sizes[1:])]
                for work, times in self.scaling.items()
            ]
            yield _table(["Growth", *sizes], growth)
        if self.footprint:
            yield _table(["Footprint", ""], [(name, f"{value:.2f}") for name, value in self.footprint.items()])


def _best(times: Mapping[str, float]) -> dict[str, float]:
    """A peer's settings follow its name, after a comma. It goes by the fastest."""
    best: dict[str, float] = {}
    for name, ms in times.items():
        system = name.partition(",")[0]
        best[system] = min(ms, best.get(system, ms))
    return best


def _comparison(title: str, figures: Times) -> str:
    rows = []
    for work, times in figures.items():
        ours, *theirs = (best := _best(times)).values()
        rows.append([work, *(f"{ms:.{1 if ms < 100 else 0}f}" for ms in best.values()), f"{min(theirs) / ours:.2f}"])
    return _table([title, *best, "Speed-up"], rows)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
