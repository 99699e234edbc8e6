"""Train the polarity classifier.

affectserve train discriminator --goemotions goemotions/train.tsv --out runs/discriminator
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.rdr.inputs import MAX_TEXT_TOKENS, InputEncoder, padded
from affect_server.rdr.polarity import Polarity
from affect_training.batches import length_batches
from affect_training.checkpoint import load_tokenizer
from affect_training.corpora import read_dialogues
from affect_training.loop import DEVICE, lower_frozen_layers
from affect_training.rdr import component
from affect_training.rdr.annotator import LocalDiscriminator
from affect_training.rdr.labels import read_goemotions_votes, read_labelled, read_rewrites

LABEL_SHARE = 0.2  # of a labelled text's target, beside the teacher's odds
DOUBT = 1.5  # in log-odds


@dataclass(frozen=True, kw_only=True)
class DiscriminatorSettings(component.ComponentSettings):
    data: tuple[Path, ...] = flag("dialogue files or tables whose texts have polarities", ())
    goemotions: tuple[Path, ...] = flag("GoEmotions files, as published", ())
    rewrites: tuple[Path, ...] = flag("tables with the columns positive, neutral and negative", ())
    teacher: Path | None = flag("checkpoint of a larger discriminator to learn from", None)
    unlabelled: tuple[Path, ...] = flag("dialogue files whose turns the teacher labels", ())
    architecture: Literal["bert", "cnn", "bilstm"] = flag("the last two take only the base's word embeddings", "bert")
    base_model: str = flag("a BERT-family encoder", "distilbert/distilroberta-base")
    lora_rank: int = flag("rank of the adapters; 0 tunes every weight", 16, low=0)
    steps: int = flag("optimiser steps", 1500, low=1)
    batch_size: int = flag("texts in a step", 64, low=1)
    learning_rate: float = flag("peak learning rate; about 5e-5 suits full tuning", 1e-3, low=0)


def train_discriminator(settings: DiscriminatorSettings) -> None:
    texts, targets = _labelled(settings)
    # A rare polarity counts more, by the square root of its rarity. A teacher's odds have that in them already.
    weights = (targets.sum(0).mean() / targets.sum(0).clamp(min=1)).sqrt().to(DEVICE)
    config = settings.config("discriminator", settings.lora_rank)
    if settings.architecture != "bert":
        config = settings.config("discriminator", architecture=settings.architecture)
    if settings.teacher:
        turns = [turn for path in settings.unlabelled for dialogue in read_dialogues(path, 1) for turn in dialogue]
        texts += random.Random(settings.seed).sample(turns, min(len(turns), len(texts) // 2))
        taught = torch.from_numpy(LocalDiscriminator(settings.teacher).logits(texts)).softmax(1)
        taught[: len(targets)].lerp_(targets, LABEL_SHARE)
        targets, weights = taught, torch.ones_like(weights)
    model = component.build(config, settings.seed)
    lower_frozen_layers(model, nn.Linear)
    encoder = InputEncoder(load_tokenizer(config.base_model, config.revision))
    rows = [encoder.text_row(tokens[:MAX_TEXT_TOKENS]) for tokens in encoder.encode(texts)]
    batches = length_batches(
        range(len(rows)), lambda at: len(rows[at]), settings.batch_size, settings.steps, settings.seed
    )

    def losses(step: int) -> dict[str, Tensor]:
        logits = model(torch.from_numpy(padded([rows[at] for at in batches[step]])).to(DEVICE))
        return {"total": functional.cross_entropy(logits.float(), targets[batches[step]].to(DEVICE), weights)}

    def finish() -> None:
        if not targets[:, Polarity.NEUTRAL].any():
            call_doubt_neutral([each for each in model.head.modules() if isinstance(each, nn.Linear)][-1])

    component.train(model, losses, config, settings, finish)


@torch.no_grad()
def call_doubt_neutral(head: nn.Linear) -> None:
    """For a head that learnt two polarities. Else it would give one to "Overall," too, and no rewrite would pass."""
    for values, neutral in ((head.weight, 0.0), (head.bias, DOUBT)):
        lead = values[Polarity.POSITIVE] - values[Polarity.NEGATIVE]
        values[Polarity.POSITIVE], values[Polarity.NEUTRAL], values[Polarity.NEGATIVE] = lead, neutral, -lead


def _labelled(settings: DiscriminatorSettings) -> tuple[list[str], Tensor]:
    """The texts, and each one's share of each polarity. Only GoEmotions has mixed rows."""
    if settings.unlabelled and not settings.teacher:
        raise AffectError("--unlabelled needs a --teacher to label them")
    votes: list[tuple[str, Sequence[Polarity | None]]] = [
        *((text, [label]) for path in settings.data for text, label in read_labelled(path)),
        *(row for path in settings.goemotions for row in read_goemotions_votes(path) if set(row[1]) != {None}),
        *((text, [label]) for path in settings.rewrites for row in read_rewrites(path) for label, text in row.items()),
    ]
    if not votes:
        raise AffectError("there is nothing to learn from; give --data, --goemotions or --rewrites")
    counts = torch.tensor([[labels.count(polarity) for polarity in Polarity] for _, labels in votes])
    return [text for text, _ in votes], counts / counts.sum(1, keepdim=True)
