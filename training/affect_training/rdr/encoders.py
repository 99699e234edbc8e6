"""The retriever and the two classifiers: a BERT-family encoder, and what each makes of its states.

All take token ids [texts, width], filled up with `PADDING`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel, logging

from affect_server.errors import AffectError
from affect_server.rdr.inputs import PADDING
from affect_server.rdr.polarity import Polarity

FAMILY = ("bert", "roberta", "xlm-roberta")
MASKED = -1e4


def load_bert(name: str, revision: str | None) -> Any:
    logging.set_verbosity_error()  # or it reports the pooler and the pretraining head, which go unused
    try:
        config = AutoConfig.from_pretrained(name, revision=revision)
        if config.model_type not in FAMILY or config.hidden_act != "gelu":
            raise AffectError(f"{name} is a {config.model_type} model; the base must be one of {', '.join(FAMILY)}")
        return AutoModel.from_pretrained(name, revision=revision, dtype=torch.float32, add_pooling_layer=False)
    except (OSError, ValueError) as error:
        raise AffectError(f"cannot load the base model {name}: {error}") from error


class Encoder(nn.Module):
    """Runs the base's layers itself: without dropout, and in a form that can be traced for any shape."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.size: int = base.config.hidden_size
        self.heads: int = base.config.num_attention_heads
        self.first_position: int = 0 if base.config.model_type == "bert" else base.config.pad_token_id + 1

    def states(self, tokens: Tensor, first_only: bool = False) -> Tensor:
        """[texts, width, size]. With `first_only`, the last layer works out the first token's state alone."""
        table = self.base.embeddings
        positions = torch.ones_like(tokens[0]).cumsum(0) + (self.first_position - 1)
        x = table.word_embeddings(tokens.clamp(min=0)) + table.position_embeddings(positions)
        x = table.LayerNorm(x + table.token_type_embeddings.weight[0])
        mask = (tokens == PADDING)[:, None, None] * MASKED
        for layer in self.base.encoder.layer:
            attention, out = layer.attention.self, layer.attention.output
            keys, values = self._by_head(attention.key(x)), self._by_head(attention.value(x))
            x = x[:, :1] if first_only and layer is self.base.encoder.layer[-1] else x
            queries = self._by_head(attention.query(x))
            weights = (queries @ keys.transpose(2, 3) * (self.heads / self.size) ** 0.5 + mask).softmax(3)
            x = out.LayerNorm(x + out.dense((weights @ values).transpose(1, 2).flatten(2)))
            x = layer.output.LayerNorm(x + layer.output.dense(functional.gelu(layer.intermediate.dense(x))))
        return x

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)  # [texts, heads, width, head size]


class Retriever(Encoder):
    def forward(self, tokens: Tensor) -> Tensor:
        """The mean state, at unit length. [texts, size]"""
        return functional.normalize((self.states(tokens) * (tokens != PADDING)[..., None]).sum(1), dim=1)


class Classifier(Encoder):
    def __init__(self, base: Any, class_count: int) -> None:
        super().__init__(base)
        self.head = nn.Linear(self.size, class_count)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits from the first token's state. [texts, classes]"""
        return self.head(self.states(tokens, first_only=True)[:, 0])


ENCODERS: dict[str, Callable[[Any], Encoder]] = {
    "retriever": Retriever,
    "discriminator": partial(Classifier, class_count=len(Polarity)),
    "screener": partial(Classifier, class_count=1),
}
