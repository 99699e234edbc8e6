"""Uses a trained discriminator to turn plain dialogues into lessons for the generators."""

import random
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from affect_server.errors import AffectError
from affect_server.prompt import PromptEncoder
from affect_server.rdr.delete import MAX_SENTENCE_TOKENS, Deletion, Sentence
from affect_server.rdr.inputs import MAX_TEXT_TOKENS, InputEncoder
from affect_server.rdr.polarity import Logits, Polarity, probabilities
from affect_server.rdr.words import sentence_spans
from affect_training.batches import run_rows
from affect_training.checkpoint import load_tokenizer
from affect_training.language_model import DialogueSettings
from affect_training.loop import DEVICE, lower_frozen_layers
from affect_training.rdr import component
from affect_training.rdr.labels import Labelled

SURE = 0.85  # surer sentences are no better: the surest are all thanks and love
READ_FOR_EACH = 5  # sentences are labelled, for each one wanted of a polarity


def draw_sentences(settings: DialogueSettings, prompts: PromptEncoder, count: int) -> list[str]:
    """Up to `count` different sentences that a generator can take."""
    rng, texts = random.Random(settings.seed), []
    for dialogues, share in settings.read(least_turns=1):
        turns, quota = [turn for turns in dialogues for turn in turns], round(share * count)
        found = (turn[a:b] for turn in rng.sample(turns, min(quota, len(turns))) for a, b in sentence_spans(turn))
        texts += [text for text in dict.fromkeys(found) if len(prompts.encode(text)) <= MAX_SENTENCE_TOKENS][:quota]
    if not texts:
        raise AffectError(f"--data has no sentence of at most {MAX_SENTENCE_TOKENS} tokens")
    rng.shuffle(texts)
    return texts


class LocalDiscriminator:
    def __init__(self, folder: Path) -> None:
        self._model, config = component.load(folder, "discriminator")
        lower_frozen_layers(self._model, nn.Linear)
        self._model.to(DEVICE)
        self._inputs = InputEncoder(load_tokenizer(config.base_model, config.revision))

    @torch.no_grad()
    def logits(self, texts: Sequence[str]) -> Logits:
        rows = [self._inputs.text_row(tokens[:MAX_TEXT_TOKENS]) for tokens in self._inputs.encode(texts)]
        return run_rows(self._model, rows, 128, "classifying").cpu().numpy()


class Annotator(LocalDiscriminator):
    def __init__(self, folder: Path, prompts: PromptEncoder, delete_share: float) -> None:
        super().__init__(folder)
        self._prompts = prompts
        self._delete_share = delete_share

    def sentences(self, settings: DialogueSettings, wanted: Collection[Polarity], count: int) -> list[Labelled]:
        """For each wanted polarity, up to `count` sentences that surely have it."""
        texts = draw_sentences(settings, self._prompts, count * READ_FOR_EACH * len(wanted))
        shares = probabilities(self.logits(texts))
        found = shares.argmax(1)
        if Polarity.NEUTRAL in wanted and Polarity.NEUTRAL not in found:  # then the least clear will do
            found[shares.max(1).argsort()[: len(texts) // READ_FOR_EACH + 1]] = Polarity.NEUTRAL
        chosen = [
            (texts[at], polarity)
            for polarity in wanted
            for at in (-shares[:, polarity].clip(max=SURE)).argsort(kind="stable")[:count]
            if found[at] == polarity
        ]
        if missing := set(wanted) - {polarity for _, polarity in chosen}:
            raise AffectError(f"the discriminator finds no {missing.pop().name.lower()} sentence in the dialogues")
        return chosen

    def delete(self, labelled: Sequence[Labelled]) -> list[Deletion]:
        if not labelled:
            return []
        sentences = [Sentence(text, self._prompts) for text, _ in labelled]
        logits = self.logits([variant for sentence in sentences for variant in sentence.variants()])
        each = np.split(logits, np.cumsum([1 + len(sentence.words) for sentence in sentences[:-1]], dtype=int))
        return [
            sentence.delete(own, polarity, self._delete_share)
            for sentence, own, (_, polarity) in zip(sentences, each, labelled, strict=True)
        ]
