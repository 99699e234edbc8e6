"""`affectserve bench`: the service through gRPC beside its peer, in turns, on the same cores and prompts."""

import asyncio
import functools
import json
import random
import statistics
import time
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from tqdm import tqdm

from affect_loadtest.driver import Call, drive
from affect_loadtest.local import local_service
from affect_loadtest.peers import OPENVINO_SETTINGS, OpenVino, openvino_shape
from affect_loadtest.prompts import text_of_length
from affect_loadtest.retrieval_bench import time_retrieval
from affect_server.client import AsyncClient, Emotion, Options
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.prompt import PromptEncoder
from affect_server.reply import Sampling
from affect_server.repository import ENSEMBLE, Manifest, Repository
from affect_server.routing import Routing
from affect_server.tokenizer import read_tokenizer

OURS = "affectserve"
SETTLE_S = 0.1  # lets the last system's threads stop spinning


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    repository: Path = flag("Triton model repository", Path("model_repository"))
    openvino_model: Path = flag("the base model, converted to int8 for OpenVINO", Path("build/openvino-gpt2-medium"))
    concurrency: tuple[int, ...] = flag("numbers of replies to write at once", (1, 8, 32), low=1)
    prompt_tokens: int = flag("tokens in", 32, low=3)
    output_tokens: int = flag("tokens out", 24, low=1)
    greedy: bool = flag("time greedy decoding instead of top-p 0.9", False)
    rounds: int = flag("timed rounds, each with new prompts, after one to warm up", 5, low=1)
    retrievals: int = flag("timed calls of each kind to Retrieve, Rewrite and Classify", 100, low=0)
    seed: int = flag("seed for the prompts", 0)
    json: bool = flag("print JSON instead of a table", False)


def bench(settings: BenchSettings) -> None:
    peers = {
        f"OpenVINO, {name}": OpenVino(settings.openvino_model, properties)
        for name, properties in OPENVINO_SETTINGS.items()
    }
    limits = (
        f"--max-prompt-tokens={max(settings.prompt_tokens, 256)}",
        f"--max-output-tokens={max(settings.output_tokens, 64)}",
        *(() if settings.retrievals else ("--flows=generate",)),
    )
    with local_service(settings.repository, *limits) as service:
        repository = Repository(settings.repository)
        versions = Routing.of(repository).routes[ENSEMBLE].serving
        encoder = PromptEncoder(read_tokenizer(repository.folder("lm_a", versions["lm_a"])), {})
        lm_a, lm_b = (Manifest.load(repository.folder(part, versions[part])) for part in ("lm_a", "lm_b"))
        ours, theirs = (
            (lm_a.block_count + lm_b.block_count, lm_a.head_count * lm_a.head_size),
            openvino_shape(settings.openvino_model),
        )
        if ours != theirs:
            raise AffectError(
                f"the served model has (blocks, width) {ours}, but {settings.openvino_model} has {theirs}"
            )
        rows, waits = asyncio.run(_measure(settings, service.address, encoder, peers))
    alone = [min(row["ms"][name] for name in peers) for row in rows if row["concurrency"] == 1]
    retrieval = [{"call": name, "ms": ms, "share": ms / alone[0] if alone else None} for name, ms in waits.items()]
    model = f"{lm_a.base_model}, {lm_b.precision}"
    if settings.json:
        print(json.dumps({"model": model, "start_s": service.start_s, "rows": rows, "retrieval": retrieval}))
        return
    print(
        f"{model}; ready in {service.start_s:.1f} s. "
        f"Median ms until the last reply is done, over {settings.rounds} rounds:\n"
    )
    print("| Replies at once |", " | ".join([OURS, *peers]), "| Speed-up over the fastest |")
    print("|---" * (len(peers) + 3) + "|")
    for row in rows:
        print(
            f"| {row['concurrency']} |",
            " | ".join(f"{ms:.0f}" for ms in row["ms"].values()),
            f"| {row['speed_up']:.2f} |",
        )
    if retrieval:
        print("\n| One client | Median ms | Multiple of OpenVINO's time for one reply |\n|---|---|---|")
    for name, ms in waits.items():
        print(f"| {name} | {ms:.1f} |", f"{ms / alone[0]:.2f} |" if alone else "|")


async def _measure(
    settings: BenchSettings, address: str, encoder: PromptEncoder, peers: dict[str, OpenVino]
) -> tuple[list[dict[str, Any]], dict[str, float]]:
    rng = random.Random(settings.seed)
    temperature = 0.0 if settings.greedy else Sampling.temperature

    async def ours(client: AsyncClient, texts: list[str]) -> list[int]:
        options = Options(temperature=temperature, min_tokens=settings.output_tokens, max_tokens=settings.output_tokens)
        calls = [Call([text], options | {"emotion": rng.choice(typing.get_args(Emotion))}) for text in texts]
        outcomes = await drive(client, calls, len(calls))
        for outcome in outcomes:
            if outcome.status != grpc.StatusCode.OK or outcome.response.prompt_token_count != settings.prompt_tokens:
                raise AffectError(
                    f"a call did not read {settings.prompt_tokens} tokens: {outcome.status.name} {outcome.details}"
                )
        return [outcome.response.output_token_count for outcome in outcomes]

    async def theirs(peer: OpenVino, texts: list[str]) -> list[int]:
        prompts = [encoder.join([encoder.encode(text)]) for text in texts]
        return peer.generate(prompts, settings.output_tokens, temperature, Sampling.top_p)

    rows = []
    async with AsyncClient(address, timeout_s=600, retry=False) as client:
        systems: dict[str, Callable[[list[str]], Awaitable[list[int]]]] = {OURS: functools.partial(ours, client)}
        systems |= {name: functools.partial(theirs, peer) for name, peer in peers.items()}
        for count in settings.concurrency:
            times: dict[str, list[float]] = {name: [] for name in systems}
            for _ in tqdm(range(1 + settings.rounds), desc=f"{count} at once", leave=False, disable=None):
                # The opening token and the turn's end are two of the tokens in.
                texts = [text_of_length(rng, encoder.tokenizer, settings.prompt_tokens - 2) for _ in range(count)]
                for name, system in systems.items():
                    await asyncio.sleep(SETTLE_S)
                    started = time.perf_counter()
                    lengths = await system(texts)
                    times[name].append(1000 * (time.perf_counter() - started))
                    if lengths != [settings.output_tokens] * count:
                        raise AffectError(f"{name} wrote {lengths} tokens instead of {settings.output_tokens} each")
            medians = {name: statistics.median(each[1:]) for name, each in times.items()}
            rows.append(
                {"concurrency": count, "ms": medians, "speed_up": min(medians[name] for name in peers) / medians[OURS]}
            )
        waits = await time_retrieval(client, rng, settings.retrievals) if settings.retrievals else {}
    return rows, waits
