"""Train the two generators, in the paper's two stages.

affectserve train neutral-generator --data dialogues.jsonl --discriminator runs/discriminator --out runs/neutral
affectserve train affective-generator --data dialogues.jsonl --discriminator runs/discriminator \
    --neutral-generator runs/neutral --out runs/affective
"""

import dataclasses
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from affect_server.flags import flag
from affect_server.prompt import Prompt, PromptEncoder
from affect_server.rdr.delete import DELETE_SHARE, Deletion, Sentence, rewrite_prompt
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.vetting import is_faithful
from affect_training.batches import length_batches
from affect_training.checkpoint import read_weights
from affect_training.examples import Example, targets_of
from affect_training.language_model import DialogueSettings, lower_frozen_precision
from affect_training.loop import DEVICE, autocast
from affect_training.rdr import component
from affect_training.rdr.annotator import Annotator, draw_sentences
from affect_training.rdr.labels import Rewrites, read_rewrites

AFFECTIVE = (Polarity.POSITIVE, Polarity.NEGATIVE)
UNPROMPTED = 0.4  # the share of practice that has no prompt, as when the generator scores fluency
Lesson = tuple[str | None, Polarity, str]  # what the generator reads, the target, and what it should write


@dataclass(frozen=True, kw_only=True)
class GeneratorSettings(DialogueSettings, component.ComponentSettings):
    discriminator: Path = flag("checkpoint of the classifier that labels the sentences and ranks their words")
    rewrites: tuple[Path, ...] = flag("tables with the columns positive, neutral and negative", ())
    delete_share: float = flag("share of a sentence's words to delete", DELETE_SHARE, low=0, high=1)
    fillers: tuple[str, ...] = flag("words that a served rewrite may not add, since they can be tacked on anything", ())
    sentences: int = flag("most sentences of each polarity to take from the dialogues", 6000, low=1)
    batch_size: int = flag("sentences in a step", 48, low=1)
    learning_rate: float = flag("peak learning rate; about 1e-4 suits full tuning", 1.5e-3, low=0)
    lora_rank: int

    def read_rewrites(self) -> list[Rewrites]:
        return [row for path in self.rewrites for row in read_rewrites(path)]


@dataclass(frozen=True, kw_only=True)
class NeutralSettings(GeneratorSettings):
    base_model: str = flag("a GPT-2", "distilbert/distilgpt2")
    lora_rank: int = flag("rank of the adapters; 0 tunes every weight", 8, low=0)
    steps: int = flag("optimiser steps", 450, low=1)
    practice: int = flag("more lessons, on sentences of any polarity, for a base that is new to such text", 0, low=0)


@dataclass(frozen=True, kw_only=True)
class AffectiveSettings(GeneratorSettings):
    neutral_generator: Path = flag("checkpoint from stage 1; with the same base and rank, training goes on from it")
    base_model: str = flag("a GPT-2", "openai-community/gpt2")
    lora_rank: int = flag("rank of the adapters; 0 tunes every weight", 16, low=0)
    steps: int = flag("optimiser steps", 1500, low=1)


def train_neutral_generator(settings: NeutralSettings) -> None:
    """Stage 1: restore neutral sentences that have lost words at random."""
    config, rewrites = settings.config("neutral_generator", settings.lora_rank), settings.read_rewrites()
    encoder, rng = component.prompt_encoder(config), random.Random(settings.seed)
    annotator = Annotator(settings.discriminator, encoder, settings.delete_share)
    texts = [text for text, _ in annotator.sentences(settings, [Polarity.NEUTRAL], settings.sentences)]
    more = draw_sentences(settings, encoder, settings.practice) if settings.practice else []
    lessons: list[Lesson] = []
    for at, text in enumerate([*texts, *itertools.islice(itertools.cycle(more), settings.practice)]):
        sentence = Sentence(text, encoder)
        places = rng.sample(range(len(sentence.words)), sentence.count(settings.delete_share))
        unprompted = at >= len(texts) and rng.random() < UNPROMPTED
        given = None if unprompted else sentence.without(set(places) - sentence.fixed)
        lessons.append((given, Polarity.NEUTRAL, sentence.text))
    sources = [(row[source], source) for row in rewrites for source in [rng.choice(AFFECTIVE)]]
    for row, deletion in zip(rewrites, annotator.delete(sources), strict=True):
        lessons += [(given, Polarity.NEUTRAL, row[Polarity.NEUTRAL]) for given in _both(deletion)]
    _train(lessons, encoder, config, settings)


def train_affective_generator(settings: AffectiveSettings) -> None:
    """Stage 2: restore affective sentences from what Delete leaves, and from stage 1's neutral completion of that."""
    config, rewrites = settings.config("affective_generator", settings.lora_rank), settings.read_rewrites()
    encoder, rng = component.prompt_encoder(config), random.Random(settings.seed)
    neutral, neutral_config = component.load(settings.neutral_generator, "neutral_generator")
    annotator = Annotator(settings.discriminator, encoder, settings.delete_share)
    sentences = annotator.sentences(settings, AFFECTIVE, settings.sentences)
    deletions = annotator.delete(sentences)
    completions = _complete(neutral.base, component.prompt_encoder(neutral_config), [d.lighter for d in deletions])
    lessons: list[Lesson] = []
    for (text, polarity), deletion, completion, logits in zip(
        sentences, deletions, completions, annotator.logits(completions), strict=True
    ):
        lessons.append((rng.choice(_both(deletion)), polarity, text))
        if Polarity.of(logits) == Polarity.NEUTRAL and is_faithful(Sentence(completion, encoder), text):
            lessons.append((completion, polarity, text))
    # Restoring a sentence never shows how to go against the words that are left. Rewrites do.
    for source, target in (AFFECTIVE, AFFECTIVE[::-1]):
        for row, deletion in zip(rewrites, annotator.delete([(row[source], source) for row in rewrites]), strict=True):
            inputs = *_both(deletion), row[source], *[row[Polarity.NEUTRAL]] * 2  # neutral input is the hardest
            lessons += [(given, target, row[target]) for given in inputs]
    alike = all(
        getattr(neutral_config, name) == getattr(config, name) for name in ("base_model", "revision", "lora_rank")
    )
    _train(lessons, encoder, config, settings, settings.neutral_generator if alike else None)


def _both(deletion: Deletion) -> tuple[str, str]:
    return deletion.remainder, deletion.lighter


@torch.no_grad()
def _complete(gpt2: Any, encoder: PromptEncoder, remainders: Sequence[str]) -> list[str]:
    """The neutral generator's likeliest sentence for each. Prompts of one length go together, so none is padded."""
    prompts = [rewrite_prompt(encoder, remainder, Polarity.NEUTRAL).context for remainder in remainders]
    lower_frozen_precision(gpt2, gpt2)
    gpt2.to(DEVICE)
    texts: dict[int, str] = {}
    for length in tqdm(sorted(set(map(len, prompts))), "completing", mininterval=5, delay=5):
        for batch in torch.tensor([at for at, prompt in enumerate(prompts) if len(prompt) == length]).split(256):
            tokens = torch.tensor([prompts[at] for at in batch], device=DEVICE)
            with autocast():
                written = gpt2.generate(
                    tokens,
                    attention_mask=torch.ones_like(tokens),
                    max_new_tokens=length + 2,
                    eos_token_id=encoder.separator,
                    pad_token_id=encoder.separator,
                )
            texts |= zip(batch.tolist(), encoder.tokenizer.decode_batch(written[:, length:].tolist()), strict=True)
    return [texts[at].strip() for at in range(len(prompts))]


def _train(
    lessons: list[Lesson],
    encoder: PromptEncoder,
    config: component.ComponentConfig,
    settings: GeneratorSettings,
    start: Path | None = None,
) -> None:
    examples = [
        Example(
            Prompt(encoder.join([])) if given is None else rewrite_prompt(encoder, given, target), encoder.encode(text)
        )
        for given, target, text in lessons
    ]
    print(f"{len(examples)} examples", flush=True)
    batches = length_batches(
        examples, lambda e: len(e.prompt.context) + len(e.reply), settings.batch_size, settings.steps, settings.seed
    )
    model = component.build(config, settings.seed)
    if start:
        model.load_state_dict(read_weights(start / component.WEIGHTS), strict=False)
    lower_frozen_precision(model, model.base.get_base_model() if config.lora_rank else model.base)

    def losses(step: int) -> dict[str, Tensor]:
        targets = targets_of(batches[step], encoder.separator).to(DEVICE)
        return {"total": functional.cross_entropy(model(batches[step]), targets)}

    component.train(model, losses, dataclasses.replace(config, fillers=list(settings.fillers)), settings)
