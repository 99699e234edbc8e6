"""The three ways in which replies are timed: in batches, under random arrivals, and at ten times the size."""

import math
import random
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from affect_loadtest.bench.jobs import OURS, Job, Play, System
from affect_loadtest.rates import highest_passing, next_rate
from affect_server.prompt import PromptEncoder

OUT_OF_THE_RACE = 2  # a peer that takes this many times as long as the fastest is timed only once
OBJECTIVE_S, PERCENTILE = 2.0, 95
PROMPT_TOKENS, OUTPUT_TOKENS = (8, 200), (8, 60)
FIRST_RATE = 4.0


class Size(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    clients: int


async def time_batches(
    systems: Mapping[str, System],
    encoder: PromptEncoder,
    rng: random.Random,
    size: Size,
    temperature: float,
    rounds: int,
) -> dict[str, float]:
    """Each system's median ms until the last reply is done. In a round, all get the same new prompts, in turn."""
    times: dict[str, list[float]] = {name: [] for name in systems}
    racing = list(systems)
    for _ in tqdm(range(1 + rounds), desc=f"{size.clients} at once", leave=False, disable=None):
        jobs = [Job.draw(rng, encoder, size.prompt_tokens, size.output_tokens) for _ in range(size.clients)]
        for name in racing:
            times[name].append(1000 * max(await systems[name].play(Play(jobs, temperature))))
        bar = OUT_OF_THE_RACE * min((times[name][0] for name in racing if name != OURS), default=0)
        racing = [name for name in racing if name == OURS or times[name][0] <= bar]
    return {name: statistics.median(each[1:] or each) for name, each in times.items()}


def arrivals(encoder: PromptEncoder, seed: int, rate: float, duration_s: float) -> list[Job]:
    """A Poisson stream with just this rate. For one seed, every rate brings the same jobs, sooner or later."""
    rng, count = random.Random(seed), math.ceil(rate * duration_s)
    gaps = np.random.default_rng(seed).exponential(size=count + 1)
    moments = (gaps.cumsum()[:-1] / gaps.sum() * count / rate).tolist()
    return [Job.draw(rng, encoder, rng.randint(*PROMPT_TOKENS), rng.randint(*OUTPUT_TOKENS), at_s) for at_s in moments]


async def fastest(settings: Mapping[str, System], encoder: PromptEncoder, seed: int) -> System:
    """The setting under which a burst of such arrivals waits least."""
    burst = Play(arrivals(encoder, seed + 1, rate=8, duration_s=2))
    waits = {name: sum(await system.play(burst)) for name, system in settings.items()}
    return settings[min(waits, key=waits.__getitem__)]


async def search_rates(
    systems: Mapping[str, System], encoder: PromptEncoder, seed: int, duration_s: float
) -> dict[str, dict[float, float]]:
    """For each system, its percentile in seconds at each rate tried. They take turns, to meet the same noise."""
    tried: dict[str, dict[float, float]] = {name: {} for name in systems}
    with tqdm(desc="arrivals", unit=" trials", leave=False, disable=None) as progress:
        while rates := {name: rate for name in systems if (rate := next_rate(_passed(tried[name]), FIRST_RATE))}:
            for name, rate in rates.items():
                waits = await systems[name].play(
                    Play(arrivals(encoder, seed, rate, duration_s), give_up_s=2 * OBJECTIVE_S)
                )
                tried[name][rate] = float(np.percentile(waits, PERCENTILE, method="inverted_cdf"))
                progress.update()
    return tried


def highest_rate(tried: Mapping[float, float]) -> float:
    return highest_passing(_passed(tried))


def _passed(tried: Mapping[float, float]) -> dict[float, bool]:
    return {rate: wait_s < OBJECTIVE_S for rate, wait_s in tried.items()}
