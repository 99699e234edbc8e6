"""The paper's two CNN discriminators and their losses (equations 13 and 14)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from affect_server.prompt import Column
from affect_training.eccrg import Eccrg, Segment

SOFT_TOKENS = 32  # a soft output mixes this many likeliest tokens; the whole vocabulary would cost a second head


class TextCnn(nn.Module):
    def __init__(self, size: int, classes: int, channels: int = 64) -> None:
        super().__init__()
        self.narrow = nn.Linear(size, 2 * channels)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(2 * channels, channels, width, padding="same") for width in (1, 3, 5)
        )
        self.out = nn.Linear(3 * channels, classes)

    def forward(self, states: Tensor, segment: Segment) -> Tensor:
        padded = segment.pad(self.narrow(states)).transpose(1, 2)  # [batch, channels, longest]
        pooled = [(conv(padded).relu() * segment.mask[:, None]).amax(-1) for conv in self.convolutions]
        return self.out(torch.cat(pooled, -1)).float()


class Adversaries(nn.Module):
    """Both discriminators read LM_A's states of a reply alone: the true tokens, or the model's soft outputs."""

    def __init__(self, size: int, emotion_count: int) -> None:
        super().__init__()
        self.semantic = TextCnn(size, 1)
        self.emotional = TextCnn(size, emotion_count)

    def forward(self, model: Eccrg, reply: Segment, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """`semantic` and `emotional` have gradients for the ECC-layer only; `discriminators` for this module only."""
        leaders = logits.topk(SOFT_TOKENS)
        soft = (leaders.values.float().softmax(-1)[..., None] * model.gpt2.wte(leaders.indices)).sum(1)
        fake = _encode(model, reply, soft)
        with torch.no_grad():
            real = _encode(model, reply, model.gpt2.wte(targets))
        emotions = reply.pad(reply.rows)[:, 0, Column.EMOTION] - 1  # -1 where none was asked for

        def emotion_loss(scores: Tensor) -> Tensor:
            return functional.cross_entropy(scores, emotions, ignore_index=-1, reduction="sum") / (
                emotions >= 0
            ).sum().clamp(min=1)

        def frozen(network: nn.Module) -> Tensor:
            weights = {name: value.detach() for name, value in network.named_parameters()}
            return torch.func.functional_call(network, weights, (fake, reply))

        return {
            # log(1 - D), as in the paper. The usual -log D ruins the replies, since soft outputs are easy to spot.
            "semantic": -functional.softplus(frozen(self.semantic)).mean(),
            "emotional": emotion_loss(frozen(self.emotional)),
            "discriminators": functional.softplus(-self.semantic(real, reply)).mean()
            + functional.softplus(self.semantic(fake.detach(), reply)).mean()
            + emotion_loss(self.emotional(real, reply)),
        }


def _encode(model: Eccrg, reply: Segment, embeddings: Tensor) -> Tensor:
    states, _ = model.run(model.lm_a, embeddings + model.gpt2.wpe(reply.offsets), reply)
    return functional.layer_norm((states - model.ecc.mean) / model.ecc.std, [model.size])
