"""A GPT-2 that rewrites. The paper's symbol for the target polarity is a vector added at each place it writes from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from affect_server.prompt import Column, Role
from affect_server.rdr.polarity import Polarity
from affect_training.examples import Example


class Generator(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.polarity = nn.Embedding(1 + len(Polarity), base.config.n_embd, padding_idx=0)
        nn.init.zeros_(self.polarity.weight)

    def forward(self, examples: Sequence[Example]) -> Tensor:
        """The logits for each token of each reply, and for its end. [tokens, vocabulary]"""
        each = [torch.tensor(example.prompt.dialogue_rows(example.reply)) for example in examples]
        rows = nn.utils.rnn.pad_sequence(each, batch_first=True).to(self.polarity.weight.device)
        gpt2 = self.base.transformer
        inputs = gpt2.wte(rows[..., Column.TOKEN]) + self.polarity(rows[..., Column.EMOTION])
        states = gpt2(inputs_embeds=inputs, use_cache=False).last_hidden_state
        return self.base.lm_head(states[rows[..., Column.ROLE] == Role.FREE])
