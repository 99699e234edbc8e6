"""Stage 2: freeze the language model and train the ECC-layer with the paper's five losses.

affectserve train ecc-layer --language-model runs/lm --labeller runs/labeller --data dialogues.jsonl --out runs/eccrg
"""

import dataclasses
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.prompt import Column, PromptEncoder, Role
from affect_training import checkpoint
from affect_training.adversaries import Adversaries
from affect_training.batches import length_batches
from affect_training.classifier import EmotionClassifier
from affect_training.corpora import read_turns
from affect_training.drafting import keep_states
from affect_training.eccrg import Eccrg
from affect_training.emotions import sentences_of
from affect_training.emphasis import Emphasis, emotion_evidence
from affect_training.examples import Example, batch_of, draw_examples, label, pools_of, targets_of, usable_pairs
from affect_training.language_model import DialogueSettings, lower_frozen_precision
from affect_training.loop import DEVICE, autocast, fit
from affect_training.topics import Swaps, Topics


@dataclass(frozen=True, kw_only=True)
class EccLayerSettings(DialogueSettings):
    language_model: Path = flag("checkpoint from stage 1")
    warm_start: bool = flag("go on from the ECC-layer that --language-model has, with its emotions and drafter", False)
    labeller: Path | None = flag("emotion classifier that labels the replies (default: the data's own labels)", None)
    emotions: tuple[str, ...] = flag("NAME, or NAME=a sentence that describes it (default: every label)", ())
    split: int | None = flag("blocks in LM_A (default: a quarter of them)", None, low=1)
    max_pairs: int = flag("most replies to read; a file gives at most its share of them", 135_000, low=1)
    topical_share: float = flag(
        "share of them to learn from, the closest to their contexts first", 1.0, low=0.01, high=1
    )
    min_confidence: float = flag("least probability at which a label is used", 0.7, low=0, high=1)
    steps: int = flag("optimiser steps", 1200, low=1)
    batch_size: int = flag("replies in a step", 32, low=1)
    learning_rate: float = flag("peak learning rate of the matrices; embeddings get 20 times as much", 3e-4, low=0)
    swapped_share: float = flag("share of conditioned replies that get another's context", 0.15, low=0, high=1)
    emotion_emphasis: float = flag("how much more the tokens that show the emotion count; 0 is no more", 1.7, low=0)
    content_emphasis: float = flag(
        "how many times more it counts to start the content, and not to end before", 4.0, low=0
    )
    topic_emphasis: float = flag("how much more the tokens count that take up the context's topic", 5.0, low=0)
    autoregressive_weight: float = flag("weight of the loss on replies with no condition", 1.0, low=0)
    reconstruction_weight: float = flag("weight of the loss on replies with content", 1.0, low=0)
    emotion_weight: float = flag("weight of the loss on replies with an emotion", 1.0, low=0)
    semantic_adversarial_weight: float = flag("weight of the semantic discriminator's verdict", 0.0, low=0)
    emotion_adversarial_weight: float = flag("weight of the emotion discriminator's verdict", 0.0, low=0)


def train_ecc_layer(settings: EccLayerSettings) -> None:
    own = (
        {}
        if settings.labeller
        else {t.text: t.emotion for path in settings.data for ts in read_turns(path) for t in ts[1:] if t.emotion}
    )
    torch.manual_seed(settings.seed)
    config = checkpoint.CheckpointConfig.load(settings.language_model)
    stage = f"ecc_layer_{sum(name.startswith('ecc_layer') for name in config.training) + 1}"
    config.training[stage if settings.warm_start else "ecc_layer"] = checkpoint.record_of(settings)
    if settings.warm_start:
        if settings.emotions or settings.split:
            raise AffectError("--warm-start keeps the layer's emotions and split; leave out --emotions and --split")
        model = checkpoint.load_eccrg(settings.language_model)
        model.ecc.requires_grad_(True)
    else:
        model, config = _new_layer(settings, config, own)
    encoder = checkpoint.load_encoder(config)
    examples, emphasis = _examples(settings, own, encoder, model.gpt2.wte.weight)
    batches = length_batches(
        examples, lambda example: len(example.prompt.context), settings.batch_size, settings.steps, settings.seed
    )
    adversaries = Adversaries(model.size, len(config.emotions))
    lower_frozen_precision(model, model.language_model)
    both = nn.ModuleDict({"model": model, "adversaries": adversaries}).to(DEVICE)
    if not settings.warm_start:
        _measure_states(model, examples[:256])

    def losses(step: int) -> dict[str, Tensor]:
        batch = batch_of(batches[step], DEVICE)
        targets = targets_of(batches[step], encoder.separator).to(DEVICE)
        final = model.final_states(batch)
        keep_states(settings.out, step, final, targets)
        logits = model.head(final)
        surprisal = emphasis.token_losses(batch, logits, targets)

        # A reply with both conditions counts half to each loss. With weights of 1, they add up to the tokens' mean.
        content = (batch.reply.rows[:, Column.ROLE] != Role.FREE).float()
        emotion = (batch.reply.rows[:, Column.EMOTION] > 0).float()
        shares = {
            "autoregressive": ((1 - content) * (1 - emotion), settings.autoregressive_weight),
            "reconstruction": (content * (1 - emotion / 2), settings.reconstruction_weight),
            "emotion": (emotion * (1 - content / 2), settings.emotion_weight),
        }
        values = {name: (share * surprisal).sum() / share.sum().clamp(min=1) for name, (share, _) in shares.items()}
        total = torch.stack([weight * share.mean() * values[name] for name, (share, weight) in shares.items()]).sum()
        if settings.semantic_adversarial_weight or settings.emotion_adversarial_weight:
            values |= adversaries(model, batch.reply, logits, targets)
            total = total + values["discriminators"]
            total = total + settings.semantic_adversarial_weight * values["semantic"]
            total = total + settings.emotion_adversarial_weight * values["emotional"]
        return values | {"total": total}

    embeddings = [module.weight for module in model.ecc.modules() if isinstance(module, nn.Embedding)]
    matrices = [value for value in model.ecc.parameters() if all(value is not other for other in embeddings)]
    groups = [
        {"params": matrices, "lr": settings.learning_rate},
        {"params": embeddings, "lr": 20 * settings.learning_rate},
        {"params": list(adversaries.parameters()), "lr": 1e-3},
    ]
    fit(both, groups, losses, settings.steps, settings)
    checkpoint.copy_weights(settings.language_model, settings.out, checkpoint.LANGUAGE_MODEL)
    if config.shortlist_size:  # it guesses from LM_B's states, which are much the same
        checkpoint.copy_weights(settings.language_model, settings.out, checkpoint.DRAFTER)
    checkpoint.save_module(model.ecc, settings.out / checkpoint.ECC_LAYER)
    config.save(settings.out)


def _new_layer(
    settings: EccLayerSettings, config: checkpoint.CheckpointConfig, own_labels: dict[str, str]
) -> tuple[Eccrg, checkpoint.CheckpointConfig]:
    names = EmotionClassifier.load(settings.labeller).classes if settings.labeller else sorted({*own_labels.values()})
    if not (emotions := sentences_of(names, settings.emotions)):
        raise AffectError("--data gives no reply an emotion; label some, or give a --labeller")
    gpt2 = checkpoint.load_language_model(settings.language_model)
    blocks, inner_size = gpt2.config.n_layer, 2 * gpt2.config.n_embd
    if (split := settings.split or max(blocks // 4, 1)) >= blocks:
        raise AffectError(f"--split must be below the model's {blocks} blocks; got {split}")
    config = dataclasses.replace(config, emotions=emotions, split=split, ecc_inner_size=inner_size, shortlist_size=0)
    return Eccrg(gpt2, split, inner_size, len(emotions)), config


def _examples(
    settings: EccLayerSettings, own_labels: dict[str, str], encoder: PromptEncoder, embeddings: Tensor
) -> tuple[list[Example], Emphasis]:
    rng = random.Random(settings.seed)
    files = [
        usable_pairs(dialogues, encoder, round(share * settings.max_pairs), rng) for dialogues, share in settings.read()
    ]
    if not any(files):
        raise AffectError("--data has no reply of a usable length, from 4 words to 160 characters and 48 tokens")
    topics = Topics(embeddings, encoder, [pair[-1] for pairs in files for pair in pairs])
    pairs = [pair for own in files if own for pair in topics.most_topical(own, settings.topical_share)]
    texts = [pair[-1] for pair in pairs]
    labels = (
        label(texts, settings.labeller, settings.min_confidence)
        if settings.labeller
        else [own_labels.get(text, "") for text in texts]
    )
    pools = pools_of(pairs, labels, encoder.emotions)
    print(f"{len(pairs)} replies; labels:", ", ".join(f"{name} {len(pool)}" for name, pool in pools.items()))
    replies = [[encoder.encode(pair[-1]) for pair in pool] for pool in pools.values()]
    evidence, count = emotion_evidence(replies, len(embeddings)), settings.steps * settings.batch_size
    swaps = Swaps(topics, pairs, labels)
    examples = draw_examples(pairs, pools, encoder, evidence, swaps, count, settings.swapped_share, rng)
    weights = settings.emotion_emphasis, settings.content_emphasis, settings.topic_emphasis
    return examples, Emphasis(evidence.to(DEVICE), topics.vectors.to(DEVICE), *weights, encoder.separator)


@torch.no_grad()
def _measure_states(model: Eccrg, examples: list[Example]) -> None:
    """Set the mean and spread that standardise LM_A's states. The opening token's huge state is left out."""
    context = batch_of(examples, DEVICE).context
    with autocast():
        states = model.encode(context)[0][context.rows[:, Column.POSITION] > 0].float()
    model.ecc.mean.copy_(states.mean(0))
    model.ecc.std.copy_(states.std(0).clamp(min=1e-3))
