"""The reply index's search beside an exact one, on vectors from real dialogue.

python loadtest/search_bench.py --data train.jsonl --queries valid.jsonl

Rows are like those of an indexed file: each turn alone, then with the turn before it, then with the one before that,
until there are enough.
"""

import argparse
import json
import random
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from affect_server.backend.stateless import StatelessModel
from affect_server.flags import flag, parse_flags
from affect_server.rdr.bank import build_index
from affect_server.rdr.inputs import DIALOGUE_TOKENS, InputEncoder, padded
from affect_server.repository import Repository
from affect_server.tokenizer import read_tokenizer
from affect_training.corpora import Half, half_of, read_dialogues

TOP = 10


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: tuple[Path, ...] = flag("dialogue files for the rows")
    queries: Path = flag("dialogue file for the contexts to search with")
    half: Half = flag("the half of it to use", "report")
    repository: Path = flag("Triton model repository", Path("model_repository"))
    row_count: int = flag("vectors to index", 1_000_000, low=TOP)
    query_count: int = flag("searches to time", 700, low=1)


def main(settings: Settings) -> None:
    repository = Repository(settings.repository)
    folder = repository.folder("retriever", repository.versions("retriever")[-1])
    model, inputs = StatelessModel(folder), InputEncoder(read_tokenizer(folder))
    texts = list(dict.fromkeys(turn for path in settings.data for turns in read_dialogues(path) for turn in turns))
    turns = model.run(padded([inputs.text_row(tokens[:DIALOGUE_TOKENS]) for tokens in inputs.encode(texts)]))
    blocks = range(-(-settings.row_count // len(turns)))
    vectors = np.concatenate([turns + np.roll(turns, back, 0) for back in blocks])[: settings.row_count]
    faiss.normalize_L2(vectors)
    contexts = [d[:at] for d in half_of(read_dialogues(settings.queries), settings.half) for at in range(1, len(d))]
    chosen = random.Random(0).sample(contexts, settings.query_count)
    queries = model.run(padded([inputs.dialogue_row(inputs.checked_turns(context, "context")) for context in chosen]))

    started = time.perf_counter()
    index = build_index(vectors)
    build_s = time.perf_counter() - started
    exact = faiss.IndexFlatIP(vectors.shape[1])
    exact.add(vectors)
    faiss.omp_set_num_threads(1)
    (found, ms), (right, exact_ms) = _search(index, queries), _search(exact, queries)
    recall = statistics.fmean(len(ours & theirs) / TOP for ours, theirs in zip(found, right, strict=True))
    figures = {"turns": len(turns), "rows": len(vectors), "build_s": build_s, "recall": recall}
    print(json.dumps(figures | {"ms": ms, "exact_ms": exact_ms}))


def _search(index: Any, queries: NDArray[np.float32]) -> tuple[list[set[int]], float]:
    """Each query's nearest rows, one query at a time, and the median ms."""
    found, times = [], []
    for query in queries:
        started = time.perf_counter()
        found.append(set(index.search(query[None], TOP)[1][0].tolist()))
        times.append(1000 * (time.perf_counter() - started))
    return found, statistics.median(times)


if __name__ == "__main__":
    main(parse_flags(argparse.ArgumentParser(description=__doc__), Settings, sys.argv[1:]))
