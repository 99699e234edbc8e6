"""Runs the parts of the benchmark that were asked for, and reports them."""

import asyncio
import contextlib
import dataclasses
import json
import random
import signal
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from affect_export.export import SHIPPED
from affect_loadtest.bench import generation, retrieval
from affect_loadtest.bench.eager import EagerFlow
from affect_loadtest.bench.footprint import measure_footprint
from affect_loadtest.bench.generation import Size
from affect_loadtest.bench.jobs import OURS, Apart, Job, Play, Service, System
from affect_loadtest.bench.peers import PEERS, Base, Continuous, PeerName, TransformersOnGpu
from affect_loadtest.bench.results import Results
from affect_loadtest.local import local_service
from affect_server.client import AsyncClient
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.prompt import PromptEncoder
from affect_server.reply import Sampling
from affect_server.repository import ENSEMBLE, Manifest, Repository
from affect_server.routing import Routing
from affect_server.scheduler import Limits
from affect_server.tokenizer import read_tokenizer

Part = Literal["top-p", "greedy", "arrivals", "retrieval", "scaling", "footprint"]
TEMPERATURES: dict[Part, float] = {"top-p": Sampling.temperature, "greedy": 0.0}
GROWTH = 10


@dataclass(frozen=True, kw_only=True)
class Workload:
    out: Path = flag("folder for the peers' converted models, the figures and the plots", Path("build"))
    concurrency: tuple[int, ...] = flag("numbers of replies to write at once", (1, 8, 32), low=1)
    prompt_tokens: int = flag("tokens in", 32, low=3)
    output_tokens: int = flag("tokens out", 24, low=1)
    rounds: int = flag("timed rounds, each with new prompts, after one to warm up", 5, low=1)
    seed: int = flag("seed for the prompts", 0, low=0)


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Workload):
    parts: tuple[Part, ...] = flag("what to time (default: all)", ())
    peers: tuple[PeerName, ...] = flag("what to compare replies with (default: all that run on a CPU)", ())
    repository: Path = flag("Triton model repository", Path("model_repository"))
    checkpoints: Path | None = flag("folder of its retrieval models' checkpoints (default: the shipped ones)", None)
    trial_s: float = flag("seconds of random arrivals at each rate", 20.0, low=1)
    retrievals: int = flag("least number of calls that rewrite, in a round", 8, low=1)
    json: bool = flag("print JSON instead of tables", False)


def bench(settings: BenchSettings, serve_flags: Sequence[str] = ()) -> None:
    peers = settings.peers or tuple(name for name, kind in PEERS.items() if kind is not TransformersOnGpu)
    settings = dataclasses.replace(settings, parts=settings.parts or typing.get_args(Part), peers=peers)
    settings.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the service and the peers end too
    with contextlib.ExitStack() as stack:
        with local_service(settings.repository, *_limits(settings, 1), *serve_flags) as service:
            run = _Run(settings)
            stack.callback(_report, run.results, settings)  # also what a run that fails has measured
            asyncio.run(run.compare(service.address))
        if "scaling" in settings.parts:
            with local_service(settings.repository, *_limits(settings, GROWTH)) as service:
                asyncio.run(run.scale(service.address))
        if "footprint" in settings.parts:
            batches = [run.jobs(count) for count in settings.concurrency * 3]
            run.results.footprint = measure_footprint(batches, run.rng, _limits(settings, 1))


def _report(results: Results, settings: BenchSettings) -> None:
    # JSON has no infinity, so a trial that was given up has null.
    figures = json.dumps(json.loads(json.dumps(vars(results)), parse_constant=lambda _: None))
    (settings.out / "bench.json").write_text(figures)
    results.plot(settings.out)
    print(figures if settings.json else results.markdown())


def _limits(settings: BenchSettings, growth: int) -> list[str]:
    """The defaults, unless the work needs more."""
    return [
        f"--max-prompt-tokens={max(growth * settings.prompt_tokens, Limits.max_prompt_tokens)}",
        f"--max-output-tokens={max(growth * settings.output_tokens, Limits.max_output_tokens)}",
        f"--max-waiting={max(growth * max(settings.concurrency), Limits.max_waiting)}",
    ]


class _Run:
    def __init__(self, settings: BenchSettings) -> None:
        self._settings, self.rng = settings, random.Random(settings.seed)
        repository = Repository(settings.repository)
        versions = Routing.of(repository).routes[ENSEMBLE].serving
        lm_a, lm_b = (Manifest.load(repository.folder(part, versions[part])) for part in ("lm_a", "lm_b"))
        self._encoder = PromptEncoder(read_tokenizer(repository.folder("lm_a", versions["lm_a"])), {})
        shape = lm_a.block_count + lm_b.block_count, lm_a.head_count * lm_a.head_size
        self._base = Base(lm_a.base_model, lm_a.revision, shape, settings.out)
        self._sizes = [Size(settings.prompt_tokens, settings.output_tokens, count) for count in settings.concurrency]
        self.results = Results(f"{lm_a.base_model}, {lm_b.precision}")

    def jobs(self, count: int) -> list[Job]:
        return [Job.draw(self.rng, self._encoder, *self._sizes[0][:2]) for _ in range(count)]

    async def compare(self, address: str) -> None:
        settings, results = self._settings, self.results
        async with AsyncClient(address, timeout_s=600, retry=False) as client:
            if {*TEMPERATURES, "arrivals"} & set(settings.parts):
                with self._peers() as peers:
                    await self._write({OURS: Service(client), **peers})
            if "retrieval" in settings.parts:
                with contextlib.closing(
                    Apart(EagerFlow, settings.repository, settings.checkpoints or SHIPPED)
                ) as eager:
                    for kind in retrieval.KINDS:
                        for clients in sorted({min(settings.concurrency), max(settings.concurrency)}):
                            results.retrieval[f"{kind}, {clients} at once"] = await retrieval.time_calls(
                                client, eager, self.rng, kind, clients, settings.retrievals, settings.rounds
                            )

    async def scale(self, address: str) -> None:
        async with AsyncClient(address, timeout_s=600, retry=False) as client:
            for size in self._sizes:
                grown = {
                    f"{GROWTH}x {name}": size._replace(**{field: GROWTH * getattr(size, field)})
                    for name, field in zip(("context", "output", "clients"), Size._fields, strict=True)
                }
                self.results.scaling[f"{size.clients} at once"] = {
                    name: (await self._time({OURS: Service(client)}, own, Sampling.temperature, 1))[OURS]
                    for name, own in ({"As above": size} | grown).items()
                }

    async def _write(self, systems: dict[str, System]) -> None:
        settings = self._settings
        for system in systems.values():
            await system.play(Play(self.jobs(1)))
        for part in (part for part in TEMPERATURES if part in settings.parts):
            for size in self._sizes:
                times = await self._time(systems, size, TEMPERATURES[part], settings.rounds)
                self.results.batches[f"{part}, {size.clients} at once"] = times
        if "arrivals" in settings.parts:
            racing = {OURS: systems[OURS]}
            for peer in (peer for peer in settings.peers if issubclass(PEERS[peer], Continuous)):
                own = {name: system for name, system in systems.items() if name.startswith(peer)}
                racing[peer] = await generation.fastest(own, self._encoder, settings.seed)
            self.results.arrivals = await generation.search_rates(
                racing, self._encoder, settings.seed, settings.trial_s
            )

    async def _time(self, systems: dict[str, System], size: Size, temperature: float, rounds: int) -> dict[str, float]:
        return await generation.time_batches(systems, self._encoder, self.rng, size, temperature, rounds)

    @contextlib.contextmanager
    def _peers(self) -> Iterator[dict[str, Apart]]:
        with contextlib.ExitStack() as stack:
            peers = {}
            for name in self._settings.peers:
                for label, options in PEERS[name].SETTINGS.items():
                    try:
                        peer = Apart(PEERS[name], self._base, options)
                    except ModuleNotFoundError as error:
                        raise AffectError(
                            f"the peer {name} needs {error.name}; run `make bench`, or choose others with --peers"
                        ) from error
                    peers[f"{name}, {label}"] = stack.enter_context(contextlib.closing(peer))
            yield peers
