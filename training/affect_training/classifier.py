"""Train an emotion classifier. One labels the training replies; another, on another base, judges.

affectserve train classifier --data goemotions/train.tsv --validation goemotions/dev.tsv --out runs/labeller
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_training.batches import length_batches, run_batches
from affect_training.corpora import read_goemotions, read_turns
from affect_training.emotions import CLASSES, GOEMOTIONS, class_of
from affect_training.loop import DEVICE, RunSettings, fit

MAX_TOKENS = 96


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings(RunSettings):
    data: Path | None = flag("GoEmotions' train.tsv, for the seven shipped emotions", None)
    labels: tuple[Path, ...] = flag("dialogue files or tables whose texts have emotions of your own", ())
    validation: Path | None = flag("GoEmotions' dev.tsv, to report accuracy on", None)
    base_model: str = flag("encoder to start from", "sentence-transformers/all-MiniLM-L12-v2")
    steps: int = flag("optimiser steps", 1200, low=1)
    batch_size: int = flag("texts in a step", 32, low=1)
    learning_rate: float = flag("peak learning rate", 1.5e-4, low=0)


class EmotionClassifier:
    """Gives a text's probability for each of its `classes`."""

    def __init__(self, source: str | Path, **config: Any) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.model = AutoModelForSequenceClassification.from_pretrained(
            source, attn_implementation="eager", **config
        ).to(DEVICE)
        self.classes: list[str] = [name for _, name in sorted(self.model.config.id2label.items())]

    @classmethod
    def load(cls, folder: Path) -> EmotionClassifier:
        if not (folder / "model.safetensors").exists():
            raise AffectError(f"{folder} holds no classifier; make one with `affectserve train classifier`")
        return cls(folder)

    def encode(self, texts: Sequence[str]) -> BatchEncoding:
        return self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        ).to(DEVICE)

    @torch.no_grad()
    def probabilities(self, texts: Sequence[str]) -> Tensor:
        """[texts, classes]"""
        if not texts:
            return torch.empty(0, len(self.classes))
        logits = run_batches(lambda batch: self.model(**self.encode(batch)).logits, texts, 128, "classifying")
        return logits.softmax(-1).cpu()


def train_classifier(settings: ClassifierSettings) -> None:
    rows = _read(settings.data) if settings.data else []
    rows += [
        (t.text, {t.emotion}) for path in settings.labels for turns in read_turns(path) for t in turns if t.emotion
    ]
    classes = list(
        dict.fromkeys([*(CLASSES if settings.data else ()), *sorted({n for _, names in rows for n in names})])
    )
    if len(classes) < 2:
        raise AffectError(f"--data or --labels must show at least 2 emotions; they have {len(classes)}")
    validation = _read(settings.validation) if settings.validation else []
    torch.manual_seed(settings.seed)
    classifier = EmotionClassifier(
        settings.base_model,
        id2label=dict(enumerate(classes)),
        attention_probs_dropout_prob=0.0,
        hidden_dropout_prob=0.0,
    )
    model = classifier.model
    model.get_input_embeddings().requires_grad_(False)  # most words are seen too rarely to improve them

    # Rare classes are drawn more often: in proportion to the square root of their size.
    sizes = Counter(label for _, labels in rows for label in labels)
    weights = [max(sizes[label] ** -0.5 for label in labels) for _, labels in rows]
    drawn = random.Random(settings.seed).choices(rows, weights, k=settings.steps * settings.batch_size)
    batches = length_batches(drawn, lambda row: len(row[0]), settings.batch_size, settings.steps, settings.seed)

    def losses(step: int) -> dict[str, Tensor]:
        targets = torch.tensor([[(name in labels) / len(labels) for name in classes] for _, labels in batches[step]])
        logits = model(**classifier.encode([text for text, _ in batches[step]])).logits
        return {"total": functional.cross_entropy(logits, targets.to(DEVICE))}

    trained = [value for value in model.parameters() if value.requires_grad]
    fit(model, [{"params": trained, "lr": settings.learning_rate}], losses, settings.steps, settings)
    classifier.tokenizer.save_pretrained(settings.out)
    model.save_pretrained(settings.out)
    if validation:
        predicted = classifier.probabilities([text for text, _ in validation]).argmax(-1).tolist()
        right = sum(classes[guess] in labels for guess, (_, labels) in zip(predicted, validation, strict=True))
        print(f"accuracy on {len(validation)} validation texts: {right / len(validation):.3f}")


def _read(path: Path) -> list[tuple[str, set[str]]]:
    return [
        (text, {CLASSES[class_of(label)] for label in labels})
        for text, labels in read_goemotions(path, len(GOEMOTIONS))
    ]
