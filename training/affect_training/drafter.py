"""The drafter: a small network that guesses a reply's next few tokens, so that one step can check several.

From LM_B's final state and the token sampled from it, it predicts the next final state, as EAGLE does, but without
attention. A wrong guess costs time and never changes a reply.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Drafter(nn.Module):
    mean: Tensor
    std: Tensor
    shortlist: Tensor  # the tokens it can guess

    def __init__(self, size: int, shortlist_size: int) -> None:
        super().__init__()
        width = size // 2
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        self.register_buffer("shortlist", torch.zeros(shortlist_size, dtype=torch.long))
        self.state_in = nn.Linear(size, width)
        self.token_in = nn.Linear(size, width, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, size), nn.GELU("tanh"), nn.Linear(size, width))
            for _ in range(2)
        )
        self.state_out = nn.Linear(width, size)

    def embed(self, embeddings: Tensor) -> Tensor:
        """`embeddings` are GPT-2's, less their mean."""
        return self.token_in(functional.layer_norm(embeddings, embeddings.shape[-1:]))

    def forward(self, states: Tensor, embeddings: Tensor) -> Tensor:
        x = self.state_in((states - self.mean) / self.std) + self.embed(embeddings)
        for block in self.blocks:
            x = x + block(x)
        return self.state_out(x) * self.std + self.mean
