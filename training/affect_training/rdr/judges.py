"""Hub models that score the flow's outputs. They made no training label and pick no output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, pipeline

from affect_server.errors import AffectError


def judge_polarities(name: str, texts: Sequence[str]) -> list[str]:
    """The classifier's own label for each text, in lower case."""
    try:
        classify = pipeline("text-classification", name, device="cpu")
    except (OSError, ValueError) as error:
        raise AffectError(f"cannot load the polarity judge {name}: {error}") from error
    unique = sorted(set(texts), key=len)
    labels = dict(zip(unique, classify(unique, batch_size=32, truncation=True), strict=True))
    return [labels[text]["label"].lower() for text in texts]


@torch.no_grad()
def judge_relevance(name: str, contexts: Sequence[str], replies: Sequence[str]) -> list[float]:
    """The cosine of each context's mean state with its reply's."""
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
        model = AutoModel.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise AffectError(f"cannot load the relevance judge {name}: {error}") from error
    unique = sorted({*contexts, *replies}, key=len)
    vectors: dict[str, Tensor] = {}
    for start in range(0, len(unique), 32):
        batch = tokenizer(unique[start : start + 32], padding=True, truncation=True, return_tensors="pt")
        states = model(**batch).last_hidden_state * batch.attention_mask[..., None]
        vectors |= zip(unique[start : start + 32], states.sum(1), strict=True)
    return [torch.cosine_similarity(vectors[a], vectors[b], 0).item() for a, b in zip(contexts, replies, strict=True)]
