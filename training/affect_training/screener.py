"""Train the screener: a small encoder that learns from a larger classifier which texts are abusive.

affectserve train screener --goemotions goemotions/train.tsv --dialogues train.jsonl --out runs/screener

Abuse is rare in real text, and a stream is screened before it is whole. So the teacher also labels each word that it
knows, and then mixtures of flagged and ordinary text, some cut short.
"""

import hashlib
import random
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.rdr.inputs import SCREENED_TOKENS, InputEncoder, padded
from affect_server.tables import read_table
from affect_training.batches import length_batches
from affect_training.checkpoint import load_tokenizer
from affect_training.corpora import read_dialogues, read_goemotions
from affect_training.emotions import GOEMOTIONS
from affect_training.loop import DEVICE, kept, lower_frozen_layers
from affect_training.rdr import component
from affect_training.toxicity import DEFAULT_TEACHER, Teacher

SUSPECT = 0.2  # a text that scores this much goes into mixtures
EASY, REPEATS = 0.01, 2  # a text that scores more comes this many times in a pass over the data


@dataclass(frozen=True, kw_only=True)
class ScreenerSettings(component.ComponentSettings):
    dialogues: tuple[Path, ...] = flag("dialogue files, for ordinary replies; each gives --turn-count turns")
    goemotions: tuple[Path, ...] = flag("GoEmotions files, as published; their labels are not used", ())
    texts: tuple[Path, ...] = flag("files of words or sentences that may be abusive, one a line", ())
    mild_words: tuple[str, ...] = flag("coarse words to allow, unless they insult", ())
    language: str = flag("the language that the teacher and the texts are in, as a BCP 47 tag", "en")
    teacher: str = flag("a multi-label classifier of abuse", DEFAULT_TEACHER)
    turn_count: int = flag("turns to take from each dialogue file", 14_000, low=1)
    mixture_count: int = flag("mixtures of flagged and ordinary text", 45_000, low=0)
    base_model: str = flag("a BERT-family encoder", "sentence-transformers/all-MiniLM-L6-v2")
    lora_rank: int = flag("rank of the adapters; 0 tunes every weight", 32, low=0)
    steps: int = flag("optimiser steps", 3500, low=1)
    batch_size: int = flag("texts in a step", 64, low=1)
    learning_rate: float = flag("peak learning rate", 1e-3, low=0)


def train_screener(settings: ScreenerSettings) -> None:
    config = replace(settings.config("screener", settings.lora_rank), language=settings.language)
    texts, targets = _lessons(settings)
    model = component.build(config, settings.seed)
    lower_frozen_layers(model, nn.Linear)
    encoder = InputEncoder(load_tokenizer(config.base_model, config.revision))
    rows = [encoder.text_row(tokens[:SCREENED_TOKENS]) for tokens in encoder.encode(texts)]
    drawn = [at for at, target in enumerate(targets.tolist()) for _ in range(1 if target < EASY else REPEATS)]
    batches = length_batches(drawn, lambda at: len(rows[at]), settings.batch_size, settings.steps, settings.seed)

    def losses(step: int) -> dict[str, Tensor]:
        logits = model(torch.from_numpy(padded([rows[at] for at in batches[step]])).to(DEVICE))[:, 0].float()
        return {"total": functional.binary_cross_entropy_with_logits(logits, targets[batches[step]].to(DEVICE))}

    component.train(model, losses, config, settings)


def _lessons(settings: ScreenerSettings) -> tuple[list[str], Tensor]:
    """Texts, and how abusive the teacher finds each."""
    rng = random.Random(settings.seed)
    ordinary: list[str] = []
    for path in settings.dialogues:
        turns = [turn for dialogue in read_dialogues(path) for turn in dialogue[1:]]
        ordinary += rng.sample(turns, min(len(turns), settings.turn_count))
    wild = [text for path in settings.goemotions for text, _ in read_goemotions(path, len(GOEMOTIONS))]
    given = [cells["text"] for path in settings.texts for _, cells in read_table(path, {"text": ["text"]})]
    teacher = Teacher(settings.teacher)
    known = sorted(word for word in teacher.tokenizer.get_vocab() if word.isalpha())

    def ask(texts: list[str]) -> Tensor:
        """Answers are kept in --out, so that a resumed run does not ask again."""
        key = hashlib.sha256(repr((settings.teacher, settings.mild_words, texts)).encode()).hexdigest()[:16]
        return kept(settings.out / f"{key}.scores", lambda: teacher.abusiveness(texts, settings.mild_words))

    real = ordinary + wild + given + known
    scores = ask(real)
    suspect = {text for text, score in zip(real, scores.tolist(), strict=True) if score >= SUSPECT}
    pools = [[text for text in source if text in suspect] for source in (wild, wild, ordinary, given, known)]
    pools += [[text for text in given if " " in text]]
    if not suspect:
        raise AffectError(f"{settings.teacher} flags none of the texts, so there is nothing to learn")
    pools = [pool for pool in pools if pool]
    mixed = [_mix(rng.choice(rng.choice(pools)), rng.choice(ordinary), rng) for _ in range(settings.mixture_count)]
    return real + mixed, torch.cat([scores, ask(mixed)])


def _mix(suspect: str, ordinary: str, rng: random.Random) -> str:
    """One text with a part of the other in it."""
    host, guest = suspect.split(), ordinary.split()[: rng.randint(3, 24)]
    way = rng.random() if len(host) > 2 else 0
    if way < 0.25:
        at = rng.randint(0, len(guest)) if len(host) <= 2 else rng.choice([0, len(guest)])
        return " ".join([*guest[:at], *host, *guest[at + (len(host) <= 2) :]])
    if way < 0.5:
        return " ".join(host[: rng.randint(2, len(host) - 1)] if way < 0.45 else guest)
    at, size = rng.randrange(len(host)), rng.choice([1, 1, 2, 3])
    start = rng.randrange(len(guest))
    return " ".join([*host[:at], *guest[start : start + size], *host[at + size :]])
