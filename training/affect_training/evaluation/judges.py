"""Models that score outputs. They share no weights with any that made a training label or picks an output."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_training.classifier import EmotionClassifier
from affect_training.loop import DEVICE, autocast

BATCH_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class Judges:
    """A judge that is turned off gives no verdicts, and its figures are left out."""

    judge: Path | None = flag("an emotion classifier that made no training label", None)
    polarity_judge: str = flag(
        "a classifier with the labels positive and negative; empty for none",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    )
    relevance_judge: str = flag(
        "a sentence encoder other than the retriever's; empty for none", "sentence-transformers/all-mpnet-base-v2"
    )
    fluency_judge: str = flag("a language model that is no GPT-2; empty for none", "HuggingFaceTB/SmolLM2-135M")

    @functools.cached_property
    def classifier(self) -> EmotionClassifier:
        if not self.judge:
            raise AffectError("--judge is required for tests of emotion")
        return EmotionClassifier.load(self.judge)

    def emotions_of(self, texts: Sequence[str]) -> list[str]:
        return [self.classifier.classes[at] for at in self.classifier.probabilities(texts).argmax(1).tolist()]

    def polarities_of(self, texts: Sequence[str]) -> list[str]:
        """The classifier's own label for each text, in lower case."""
        if not self.polarity_judge:
            return []
        with _loading(self.polarity_judge):
            classify = pipeline("text-classification", self.polarity_judge, device=DEVICE)
        unique = sorted(set(texts), key=len)
        labels = dict(zip(unique, classify(unique, batch_size=BATCH_SIZE, truncation=True), strict=True))
        return [labels[text]["label"].lower() for text in texts]

    @torch.no_grad()
    def relevances(self, contexts: Sequence[str], replies: Sequence[str]) -> list[float]:
        """The cosine of each context's mean state with its reply's."""
        if not self.relevance_judge:
            return []
        tokenizer, model = _load(self.relevance_judge, AutoModel)
        vectors: dict[str, Tensor] = {}
        for texts in _batches([*contexts, *replies]):
            batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(DEVICE)
            with autocast():
                states = model(**batch).last_hidden_state.float() * batch.attention_mask[..., None]
            vectors |= zip(texts, states.sum(1), strict=True)
        return [
            torch.cosine_similarity(vectors[a], vectors[b], 0).item() for a, b in zip(contexts, replies, strict=True)
        ]

    @torch.no_grad()
    def surprisals(self, texts: Sequence[str]) -> list[tuple[float, int]]:
        """Each text's nats and tokens, as a line of its own."""
        if not self.fluency_judge:
            return []
        tokenizer, model = _load(self.fluency_judge, AutoModelForCausalLM)
        found: dict[str, tuple[float, int]] = {}
        opening = tokenizer.encode("\n", add_special_tokens=False)
        for own in _batches(texts):
            rows = [torch.tensor(opening + tokenizer.encode(text, add_special_tokens=False)) for text in own]
            tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(DEVICE)
            with autocast():
                logits = model(tokens.clamp(min=0), use_cache=False).logits
            for text, row, scores in zip(own, rows, logits, strict=True):
                nats = functional.cross_entropy(scores[: len(row) - 1].float().cpu(), row[1:], reduction="sum")
                found[text] = nats.item(), len(row) - 1
        return [found[text] for text in texts]


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise AffectError(f"cannot load the judge {name}: {error}") from error


def _load(name: str, kind: Any) -> tuple[Any, Any]:
    with _loading(name):
        return AutoTokenizer.from_pretrained(name), kind.from_pretrained(name, dtype=torch.float32).to(DEVICE)


def _batches(texts: Sequence[str]) -> list[list[str]]:
    unique = sorted(set(texts), key=lambda text: (len(text), text))
    return [unique[at : at + BATCH_SIZE] for at in range(0, len(unique), BATCH_SIZE)]
