"""Stage 3: distil the drafter from the final states that stage 2 saw. It only makes serving faster.

affectserve train drafter --ecc-layer runs/ecc --out runs/eccrg
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.reply import Sampling
from affect_training import checkpoint
from affect_training.drafter import Drafter
from affect_training.loop import DEVICE, RunSettings, fit

STATES = "states"
MAX_STATE_FILES = 2000  # the newest are kept; one is about 1 MB for gpt2-medium
DEPTH = 2  # guesses in a row that training follows, so that the drafter learns to read its own states


@dataclass(frozen=True, kw_only=True)
class DrafterSettings(RunSettings):
    ecc_layer: Path = flag("stage 2's --out, with its states folder")
    shortlist: int = flag("number of commonest tokens that can be guessed", 2048, low=1)
    steps: int = flag("optimiser steps", 3500, low=1)
    batch_size: int = flag("positions in a step", 512, low=1)
    learning_rate: float = flag("peak learning rate", 2e-3, low=0)


def keep_states(folder: Path, step: int, states: Tensor, targets: Tensor) -> None:
    """Store a step's final states, each with the token that followed it."""
    (folder / STATES).mkdir(exist_ok=True)
    path = folder / STATES / f"{step % MAX_STATE_FILES}.safetensors"
    save_file({"states": states.detach().half(), "targets": targets}, path)


def train_drafter(settings: DrafterSettings) -> None:
    config = checkpoint.CheckpointConfig.load(settings.ecc_layer)
    files = [load_file(path) for path in sorted((settings.ecc_layer / STATES).glob("*.safetensors"))]
    if not files:
        raise AffectError(f"{settings.ecc_layer / STATES} holds no states; `affectserve train ecc-layer` writes them")
    states, targets = (torch.cat([file.pop(name) for file in files]).to(DEVICE) for name in ("states", "targets"))
    embeddings = checkpoint.load_language_model(settings.ecc_layer).transformer.wte.weight.to(DEVICE)
    embeddings = embeddings - embeddings.mean(0)

    # The end of a turn is never worth guessing: the step that samples it is the last.
    inside = targets != checkpoint.load_encoder(config).separator
    counts = targets[inside].bincount()
    torch.manual_seed(settings.seed)
    drafter = Drafter(states.shape[1], min(settings.shortlist, int(counts.count_nonzero()))).to(DEVICE)
    drafter.shortlist.copy_(counts.topk(len(drafter.shortlist)).indices.sort().values)
    sample = states[torch.randint(len(states), [20_000])].float()
    drafter.mean.copy_(sample.mean(0))
    drafter.std.copy_(sample.std(0).clamp(min=1e-3))
    head = embeddings[drafter.shortlist].T / Sampling.temperature
    offset = drafter.mean @ head
    starts = inside.unfold(0, DEPTH, 1).all(1).nonzero()[:, 0]

    def log_probabilities(final: Tensor) -> Tensor:
        return (((final - drafter.mean) @ head).float() + offset).log_softmax(-1)  # centred, for bf16's sake

    def losses(_: int) -> dict[str, Tensor]:
        at = starts[torch.randint(len(starts), [settings.batch_size])]
        guess, values = states[at].float(), {"total": torch.zeros([], device=DEVICE)}
        for depth in range(1, DEPTH + 1):
            guess, truth = drafter(guess, embeddings[targets[at + depth - 1]]), states[at + depth].float()
            actual, expected = log_probabilities(guess), log_probabilities(truth).exp()
            distance = functional.smooth_l1_loss(guess / drafter.std, truth / drafter.std)
            values["total"] = values["total"] + (distance - (expected * actual).sum(-1).mean()) / depth
            values[f"overlap_{depth}"] = torch.minimum(actual.detach().exp(), expected).sum(-1).mean()
        return values

    fit(
        drafter,
        [{"params": list(drafter.parameters()), "lr": settings.learning_rate}],
        losses,
        settings.steps,
        settings,
    )
    checkpoint.copy_weights(settings.ecc_layer, settings.out, checkpoint.LANGUAGE_MODEL, checkpoint.ECC_LAYER)
    checkpoint.save_module(drafter, settings.out / checkpoint.DRAFTER)
    training = config.training | {"drafter": checkpoint.record_of(settings)}
    dataclasses.replace(config, shortlist_size=len(drafter.shortlist), training=training).save(settings.out)
