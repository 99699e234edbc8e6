"""What a text is about, cheaply: the sum of its tokens' embeddings, in which common tokens count for little."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from affect_server.prompt import PromptEncoder
from affect_training.corpora import Dialogue

HALF_WEIGHT_RATE = 3e-4  # a token that makes up this share of the text counts half
SWAP_CANDIDATES = 3000


class Topics:
    def __init__(self, embeddings: Tensor, encoder: PromptEncoder, texts: Sequence[str]) -> None:
        """`texts` show how common each token is."""
        self._encoder = encoder
        counts = torch.tensor([token for text in texts for token in encoder.encode(text)]).bincount(
            minlength=len(embeddings)
        )
        weights = HALF_WEIGHT_RATE / (HALF_WEIGHT_RATE + counts / counts.sum())
        weights[[encoder.opening, encoder.separator]] = 0
        centre = (counts * weights) @ embeddings / (counts * weights).sum()
        self.vectors = functional.normalize(embeddings - centre) * weights[:, None]  # [vocabulary, size]

    def of(self, texts: Sequence[str]) -> Tensor:
        """[texts, size]"""
        tokens = [self._encoder.encode(text) for text in texts]
        starts = torch.tensor([0, *map(len, tokens)]).cumsum(0)[:-1]
        flat = torch.tensor([token for own in tokens for token in own], dtype=torch.long)
        return damped(functional.embedding_bag(flat, self.vectors, starts, mode="sum"))

    def most_topical(self, pairs: Sequence[Dialogue], share: float) -> list[Dialogue]:
        """That share of the pairs whose replies keep closest to the turn before."""
        closeness = (self.of([pair[-2] for pair in pairs]) * self.of([pair[-1] for pair in pairs])).sum(1)
        return [pairs[at] for at in sorted(closeness.topk(math.ceil(share * len(pairs))).indices.tolist())]


class Swaps:
    """Finds a reply another context: on its topic, but whose own reply does not show its emotion.

    With a context drawn at random, the layer would learn to ignore any context that does not suit the emotion.
    """

    def __init__(self, topics: Topics, pairs: Sequence[Dialogue], labels: Sequence[str]) -> None:
        self._topics, self._pairs, self._labels = topics, pairs, labels
        self._contexts = topics.of([pair[-2] for pair in pairs])

    def context_for(self, reply: str, emotion: str | None, rng: random.Random) -> Dialogue:
        drawn = rng.choices(range(len(self._pairs)), k=min(SWAP_CANDIDATES, 30 + len(self._pairs) // 10))
        others = [at for at in drawn if self._labels[at] != emotion and reply not in self._pairs[at]] or drawn
        return self._pairs[others[int((self._contexts[others] @ self._topics.of([reply])[0]).argmax())]][:-1]


def damped(sums: Tensor) -> Tensor:
    """Nearly of unit length, unless the text has hardly a word of weight."""
    return sums / (1 + sums.square().sum(-1, keepdim=True)).sqrt()
