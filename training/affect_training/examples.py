"""Stage 2's examples: a context, its reply, and a condition drawn from that reply."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from affect_server.errors import AffectError
from affect_server.prompt import Prompt, PromptEncoder
from affect_training.classifier import EmotionClassifier
from affect_training.corpora import Dialogue
from affect_training.eccrg import Batch
from affect_training.emotions import CLASSES

MAX_REPLY_CHARACTERS = 160
MAX_REPLY_TOKENS = 48
MIN_REPLY_WORDS = 4  # shorter ones are mostly stock phrases
# Most contexts are short, since they are half of a step's work. The few long ones keep long dialogues familiar.
CONTEXT_BUDGETS = {24: 0.6, 48: 0.32, 112: 0.08}
# The share of examples that has (an emotion, content). Users give phrases; the paper gives the whole reply.
CONDITIONS = {
    (True, None): 0.45,
    (True, "phrase"): 0.15,
    (True, "reply"): 0.01,
    (False, "phrase"): 0.26,
    (False, "reply"): 0.03,
    (False, None): 0.10,
}
PHRASE_WORDS = {1: 0.15, 2: 0.2, 3: 0.35, 4: 0.15, 6: 0.1, 9: 0.05}


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    reply: tuple[int, ...]


def batch_of(examples: Sequence[Example], device: torch.device) -> Batch:
    return Batch.of([example.prompt for example in examples], [example.reply for example in examples], device)


def usable_pairs(dialogues: Sequence[Dialogue], limit: int, rng: random.Random) -> list[Dialogue]:
    """At most `limit` dialogue prefixes, each ending in a reply to learn from. No reply appears twice."""
    pairs = {
        turns[at].lower(): turns[max(at - 8, 0) : at + 1]
        for turns in dialogues
        for at in range(1, len(turns))
        if len(turns[at].split()) >= MIN_REPLY_WORDS and len(turns[at]) <= MAX_REPLY_CHARACTERS
    }
    return rng.sample(list(pairs.values()), min(limit, len(pairs)))


def label(replies: Sequence[str], labeller: Path) -> Tensor:
    """Class probabilities of `replies`, cached in the labeller's folder."""
    classifier = EmotionClassifier.load(labeller)
    digest = hashlib.sha256((labeller / "model.safetensors").read_bytes() + "\n".join(replies).encode()).hexdigest()
    path = labeller / "labels" / f"{digest[:16]}.safetensors"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        save_file({"probabilities": classifier.probabilities(replies)}, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)
    return load_file(path)["probabilities"]


def confident_pools(
    pairs: Sequence[Dialogue], probabilities: Tensor, emotions: Sequence[str], floor: float
) -> dict[str, list[Dialogue]]:
    """For each emotion, the pairs whose reply has it with a probability of at least `floor`."""
    pools = {}
    for emotion in emotions:
        column = probabilities[:, CLASSES.index(emotion)]
        sure = torch.nonzero((column >= floor) & (probabilities.argmax(1) == CLASSES.index(emotion)))[:, 0]
        pools[emotion] = [pairs[at] for at in sure.tolist()]
        if not pools[emotion]:
            raise AffectError(
                f"no reply shows {emotion} with a probability of {floor}; add data or lower --min-confidence"
            )
    return pools


def draw_examples(
    pairs: Sequence[Dialogue],
    pools: dict[str, list[Dialogue]],
    encoder: PromptEncoder,
    count: int,
    swapped_share: float,
    rng: random.Random,
) -> list[Example]:
    """`count` examples, in which each emotion is asked for equally often."""
    decks: dict[str | None, list[Dialogue]] = {}
    examples = []
    for has_emotion, kind in rng.choices(list(CONDITIONS), list(CONDITIONS.values()), k=count):
        emotion = rng.choice(list(pools)) if has_emotion else None
        if not decks.get(emotion):
            source = pools[emotion] if emotion else pairs
            decks[emotion] = rng.sample(source, len(source))
        *context, text = decks[emotion].pop()
        if (emotion or kind) and rng.random() < swapped_share:  # callers ask for what the context does not suggest
            *context, _ = rng.choice(pairs)
        [budget] = rng.choices(list(CONTEXT_BUDGETS), list(CONTEXT_BUDGETS.values()))
        turns = encoder.fit(context, budget) or [encoder.encode(context[-1])[-48:]]
        reply = encoder.encode(text)[:MAX_REPLY_TOKENS]
        content = reply if kind == "reply" else encoder.encode(_phrase(text, rng))[:MAX_REPLY_TOKENS] if kind else ()
        examples.append(Example(encoder.prompt(turns, content, emotion), reply))
    return examples


def _phrase(text: str, rng: random.Random) -> str:
    words = text.split()
    [length] = rng.choices(list(PHRASE_WORDS), list(PHRASE_WORDS.values()))
    length = min(length, len(words) - 2)
    # Of two draws, keep the one with the longer words: users ask for content, not for "of the".
    starts = [rng.randint(0, len(words) - length) for _ in range(2)]
    spans = [words[start : start + length] for start in starts]
    return " ".join(max(spans, key=lambda span: max(len(word.strip(".,!?")) for word in span))).rstrip(".,!?;:")
