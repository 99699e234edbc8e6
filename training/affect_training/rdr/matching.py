"""Train a matcher to tell a context's own reply from others.

affectserve train matcher --architecture smn --data dialogues.jsonl --out runs/smn
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from affect_server.flags import flag
from affect_server.rdr.inputs import InputEncoder, matcher_rows
from affect_training.checkpoint import load_tokenizer
from affect_training.language_model import DialogueSettings
from affect_training.loop import DEVICE
from affect_training.rdr import component
from affect_training.rdr.pairs import pair_batches


@dataclass(frozen=True, kw_only=True)
class MatcherSettings(DialogueSettings, component.ComponentSettings):
    architecture: Literal["smn", "msn"] = flag("the sequential matching network, or the multi-hop selector network")
    base_model: str = flag("a BERT-family model to take word embeddings from", "sentence-transformers/all-MiniLM-L6-v2")
    steps: int = flag("optimiser steps", 1500, low=1)
    batch_size: int = flag("contexts in a step", 32, low=2)
    wrong_replies: int = flag("other replies that each context is shown", 3, low=1)
    learning_rate: float = flag("peak learning rate", 2e-3, low=0)


def train_matcher(settings: MatcherSettings) -> None:
    config = settings.config("matcher", architecture=settings.architecture)
    model = component.build(config, settings.seed)
    encoder = InputEncoder(load_tokenizer(config.base_model, config.revision))
    batches = pair_batches(settings, encoder, settings.batch_size, settings.steps)

    def losses(step: int) -> dict[str, Tensor]:
        rows = np.concatenate([matcher_rows(pair.context, [pair.reply]) for pair in batches[step]])
        tokens = torch.from_numpy(rows).to(DEVICE)
        replies = torch.stack([tokens[:, -1].roll(shift, 0) for shift in range(1 + settings.wrong_replies)], 1)
        scores = model.scores(tokens[:, :-1], replies)
        total = functional.cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long, device=DEVICE))
        return {"total": total, "first": (scores.argmax(1) == 0).float().mean()}

    component.train(model, losses, config, settings)
