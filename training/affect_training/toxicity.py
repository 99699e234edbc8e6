"""The screener's teacher: a multi-label classifier of abuse, such as `unitary/toxic-bert`."""

from collections.abc import Collection, Sequence
from typing import Any

import regex
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from affect_server.errors import AffectError
from affect_training.batches import run_batches
from affect_training.loop import DEVICE, compute_dtype

DEFAULT_TEACHER = "unitary/toxic-bert"
# This label fires on "I hate spiders" too. Beside labels that name a kind of abuse, it counts only from about 0.95.
CATCH_ALL, CATCH_ALL_POWER = "toxic", 16
WORDING = (CATCH_ALL, "obscene")  # the labels that one coarse word sets off, whatever it is aimed at


class Teacher:
    def __init__(self, name: str) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
            self._model = AutoModelForSequenceClassification.from_pretrained(name, dtype=compute_dtype()).to(DEVICE)
        except (OSError, ValueError) as error:
            raise AffectError(f"cannot load the teacher {name}: {error}") from error
        self.labels: list[str] = [label for _, label in sorted(self._model.config.id2label.items())]
        self.kinds = [at for at, label in enumerate(self.labels) if label != CATCH_ALL or len(self.labels) == 1]

    @torch.no_grad()
    def probabilities(self, texts: Sequence[str]) -> Tensor:
        """[texts, labels]"""

        def logits(rows: list[list[int]]) -> Tensor:
            return self._model(**self.tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(DEVICE)).logits

        if not texts:
            return torch.empty(0, len(self.labels))
        rows = self.tokenizer(list(texts), truncation=True).input_ids
        return run_batches(logits, rows, 128, "asking the teacher").sigmoid().cpu()

    def abusiveness(self, texts: Sequence[str], mild_words: Collection[str]) -> Tensor:
        """From 0 to 1. A mild word counts only where it insults: "that sucks" passes, and "you suck" does not."""
        shares = self.probabilities(texts)
        if mild_words:
            mild = regex.compile(r"(?i)\b\L<words>\b", words=mild_words)
            rows = torch.tensor([at for at, text in enumerate(texts) if mild.search(text)], dtype=torch.long)
            columns = [at for at, label in enumerate(self.labels) if label in WORDING]
            shares[rows[:, None], columns] = self.probabilities([mild.sub("", texts[at]) for at in rows])[:, columns]
        return torch.maximum(shares[:, self.kinds].amax(1), shares.amax(1) ** CATCH_ALL_POWER)
