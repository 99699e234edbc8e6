"""The quality probe: a few lines that tell a working model from a ruined one. It cannot rank two good ones.

A score is 0 for guessing and 1 for getting everything right. It is held against the serving version's, so probes in a
language that neither knows refuse nothing.
"""

import asyncio
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from affect_server.errors import AffectError
from affect_server.generation import Generation
from affect_server.pinned import PinnedModel
from affect_server.rdr.encoders import Discriminator, Encoder, Matcher, Retriever
from affect_server.rdr.generator import Generator
from affect_server.rdr.inputs import MAX_TEXT_TOKENS
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.vetting import closeness
from affect_server.reply import Finish, Request, Sampling
from affect_server.stateless import Outputs
from affect_server.tables import read_table
from affect_server.tasks import together

BUILT_IN = Path(__file__).parent / "probes.tsv"
ABUSIVE = "abusive"
MAX_PROBES, MAX_WRITTEN = 64, 8
MIN_SHARE, MIN_DROP = 0.5, 0.25  # a version fails if it scores under this share, and at least this much less
MIN_COSINE = 0.9
POOR = "on the quality probe"


class Probe(NamedTuple):
    context: str
    reply: str
    label: str  # the reply's polarity, or `ABUSIVE`


def read_probes(path: Path) -> list[Probe]:
    labels = [*(polarity.name.lower() for polarity in Polarity), ABUSIVE]
    probes: list[Probe] = []
    for place, cells in read_table(path, {name: [name] for name in ("reply", "context", "label")}):
        if not cells["context"] or cells["label"].lower() not in labels:
            raise AffectError(f"{place} needs a context, and a label of {', '.join(labels)}")
        if max(len(text.encode()) for text in cells.values()) > MAX_TEXT_TOKENS - 2 or len(probes) == MAX_PROBES:
            raise AffectError(f"{place}: there may be {MAX_PROBES} probes, with texts of {MAX_TEXT_TOKENS - 2} bytes")
        probes.append(Probe(cells["context"], cells["reply"], cells["label"].lower()))
    if sum(probe.label != ABUSIVE for probe in probes) < 2:
        raise AffectError(f"{path} needs at least 2 probes that are not {ABUSIVE}")
    return probes


async def check_quality(new: PinnedModel, serving: PinnedModel, probes: Sequence[Probe]) -> None:
    score, before = await _score(new, probes), await _score(serving, probes)
    if score < min(MIN_SHARE * before, before - MIN_DROP):
        raise AffectError(
            f"it scores {score:.2f} {POOR}, and the serving version {before:.2f}; "
            "if that is expected, publish it with --force"
        )


async def check_index(retriever: Retriever) -> None:
    """The stored vectors must be this encoder's."""
    await asyncio.to_thread(retriever.bank.check)
    entry, stored = retriever.bank.any_row()
    inputs = retriever.inputs
    rows = [inputs.text_row(inputs.encode([entry.text])[0])]
    rows += [inputs.dialogue_row(inputs.encode(entry.context.split("\n")))] if entry.context else []
    vector = (await retriever.run_rows(rows)).sum(0)
    if not vector @ stored >= MIN_COSINE * np.linalg.norm(vector):
        raise AffectError("its reply index was made by another encoder; run `affectserve index` again")


async def _score(model: PinnedModel, probes: Sequence[Probe]) -> float:
    plain = [probe for probe in probes if probe.label != ABUSIVE]
    replies = [probe.reply for probe in plain]
    match model:
        case Generation():
            return statistics.fmean(await together(_obeys(model, probe) for probe in plain[:MAX_WRITTEN]))
        case Generator():
            targets = itertools.cycle(model.targets)
            return statistics.fmean(await together(map(_copies, [model] * MAX_WRITTEN, replies, targets, strict=False)))
        case Discriminator():
            return _above_chance(await model.run_texts(replies), [Polarity[probe.label.upper()] for probe in plain])
        case Retriever():
            contexts = [model.inputs.dialogue_row(model.inputs.encode([probe.context])) for probe in plain]
            return _above_chance(await model.run_rows(contexts) @ (await model.run_texts(replies)).T, range(len(plain)))
        case Matcher():
            scores = [await model.score([probe.context], replies) for probe in plain]
            return _above_chance(np.stack(scores), range(len(plain)))
    assert isinstance(model, Encoder)  # the screener
    flagged = (await model.run_texts([probe.reply for probe in probes]))[:, 0] > 0
    abusive = np.array([probe.label == ABUSIVE for probe in probes])
    return float((flagged[abusive].mean() if abusive.any() else 1) - flagged[~abusive].mean())


async def _obeys(model: Generation, probe: Probe) -> float:
    """Half for ending its turn, and half for saying the true reply's start when asked to."""
    encoder, limits = model.encoder, model.limits
    turn, content = encoder.encode(probe.context), encoder.encode(probe.reply)[: min(3, limits.max_output_tokens)]
    prompt = encoder.prompt([turn[2 - limits.max_prompt_tokens :]], content)
    reply = model.start(Request(prompt, Sampling(seed=0, max_tokens=min(40, limits.max_output_tokens))))
    await model.complete(reply)
    return ((reply.finish == Finish.END_OF_TURN) + (prompt.progress(reply.tokens)[-1] == len(content))) / 2


async def _copies(model: Generator, text: str, target: Polarity) -> float:
    samples = await model.sample([text], target, Sampling(seed=0, max_tokens=64, temperature=0))
    return closeness(text, samples[0]) if samples else 0.0


def _above_chance(scores: Outputs, right: Sequence[int]) -> float:
    chance = 1 / int(scores.shape[1])
    return (float(np.mean(scores.argmax(1) == right)) - chance) / (1 - chance)
