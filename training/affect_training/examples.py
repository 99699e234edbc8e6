"""Stage 2's examples: a context, its reply, and a condition drawn from that reply."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import regex
import torch
from torch import Tensor

from affect_server.errors import AffectError
from affect_server.prompt import Prompt, PromptEncoder
from affect_server.rdr.words import UNSPACED
from affect_training.classifier import EmotionClassifier
from affect_training.corpora import Dialogue
from affect_training.eccrg import Batch
from affect_training.loop import kept
from affect_training.topics import Swaps

MAX_REPLY_CHARACTERS = 160
MAX_REPLY_TOKENS = 48
MIN_REPLY_WORDS = 4  # shorter ones are mostly stock phrases
# Most contexts are short, since they are half of a step's work. The few long ones keep long dialogues familiar.
CONTEXT_BUDGETS = {24: 0.6, 48: 0.32, 112: 0.08}
# The share of examples that has (an emotion, content). Users give phrases; the paper gives the whole reply.
CONDITIONS = {
    (True, None): 0.50,
    (True, "phrase"): 0.22,
    (True, "reply"): 0.01,
    (False, "phrase"): 0.16,
    (False, "reply"): 0.03,
    (False, None): 0.08,
}
PHRASE_WORDS = {1: 0.15, 2: 0.2, 3: 0.35, 4: 0.15, 6: 0.1, 9: 0.05}


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    reply: tuple[int, ...]


def batch_of(examples: Sequence[Example], device: torch.device) -> Batch:
    return Batch.of([example.prompt for example in examples], [example.reply for example in examples], device)


def targets_of(examples: Sequence[Example], separator: int) -> Tensor:
    """The token that each row of a model's logits should give."""
    return torch.tensor([token for example in examples for token in (*example.reply, separator)])


def usable_pairs(
    dialogues: Sequence[Dialogue], encoder: PromptEncoder, limit: int, rng: random.Random
) -> list[Dialogue]:
    """At most `limit` dialogue prefixes, each ending in a reply to learn from. No reply appears twice."""
    pairs = {
        turns[at].lower(): turns[max(at - 8, 0) : at + 1]
        for turns in dialogues
        for at in range(1, len(turns))
        if len(turns[at]) <= MAX_REPLY_CHARACTERS and len(_words(turns[at])) >= MIN_REPLY_WORDS
    }
    drawn = rng.sample(list(pairs.values()), min(limit, len(pairs)))
    return [pair for pair in drawn if len(encoder.encode(pair[-1])) <= MAX_REPLY_TOKENS]


def label(replies: Sequence[str], labeller: Path, floor: float) -> list[str]:
    """Each reply's likeliest emotion, or nothing if that is less likely than `floor`. Cached beside the labeller."""
    classifier = EmotionClassifier.load(labeller)
    digest = hashlib.sha256((labeller / "model.safetensors").read_bytes() + "\n".join(replies).encode()).hexdigest()
    path = labeller / "labels" / f"{digest[:16]}.safetensors"
    shares, places = kept(path, lambda: classifier.probabilities(replies)).max(1)
    return [
        classifier.classes[at] * (share >= floor) for share, at in zip(shares.tolist(), places.tolist(), strict=True)
    ]


def pools_of(pairs: Sequence[Dialogue], labels: Sequence[str], emotions: Sequence[str]) -> dict[str, list[Dialogue]]:
    """For each emotion, the pairs whose reply has it."""
    pools = {name: [pair for pair, own in zip(pairs, labels, strict=True) if own == name] for name in emotions}
    if empty := [name for name, pool in pools.items() if not pool]:
        raise AffectError(
            f"no reply of a usable length shows {empty[0]}; add data, leave it out of a new layer with --emotions, "
            "raise --topical-share, or lower a labeller's --min-confidence"
        )
    return pools


def draw_examples(
    pairs: Sequence[Dialogue],
    pools: dict[str, list[Dialogue]],
    encoder: PromptEncoder,
    evidence: Tensor,
    swaps: Swaps,
    count: int,
    swapped_share: float,
    rng: random.Random,
) -> list[Example]:
    """`count` examples, in which each emotion is asked for equally often. `evidence` is [vocabulary, emotions]."""
    decks: dict[str | None, list[Dialogue]] = {}
    examples = []
    for has_emotion, kind in rng.choices(list(CONDITIONS), list(CONDITIONS.values()), k=count):
        emotion = rng.choice(list(pools)) if has_emotion else None
        if not decks.get(emotion):
            source = pools[emotion] if emotion else pairs
            decks[emotion] = rng.sample(source, len(source))
        *context, text = decks[emotion].pop()
        if (emotion or kind) and rng.random() < swapped_share:  # callers ask for what the context does not suggest
            context = list(swaps.context_for(text, emotion, rng))
        [budget] = rng.choices(list(CONTEXT_BUDGETS), list(CONTEXT_BUDGETS.values()))
        turns = encoder.fit(context, budget) or [encoder.encode(context[-1])[-48:]]
        reply = encoder.encode(text)
        content = reply if kind == "reply" else encoder.encode_phrase(_phrase(text, rng)) if kind else ()
        if emotion and kind == "phrase":  # or the layer would leave it to the phrase to show the emotion
            shown = evidence[:, list(pools).index(emotion)]
            content = min(
                content, encoder.encode_phrase(_phrase(text, rng)), key=lambda own: float(shown[list(own)].mean())
            )
        examples.append(Example(encoder.prompt(turns, content, emotion), reply))
    return examples


def _words(text: str) -> list[str]:
    """With their punctuation and the space before them. A Chinese character counts as one."""
    return regex.findall(rf" ?(?:{UNSPACED}|(?:(?!{UNSPACED})\S)+)", text)


def _phrase(text: str, rng: random.Random) -> str:
    words = _words(text)
    [length] = rng.choices(list(PHRASE_WORDS), list(PHRASE_WORDS.values()))
    length = min(length, len(words) - 2)
    # Of two draws, keep the one with the longer words: users ask for content, not for "of the".
    starts = [rng.randint(0, len(words) - length) for _ in range(2)]
    spans = [words[start : start + length] for start in starts]
    return "".join(max(spans, key=lambda span: max(len(word.strip(" .,!?")) for word in span))).rstrip(".,!?;:")
