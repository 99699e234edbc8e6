"""The shipped emotions: the sentence that describes each, and the GoEmotions labels that count as it."""

from collections.abc import Iterable, Sequence

from affect_server.prompt import fold_label

SENTENCES = {
    "admiration": "I feel admiration.",
    "approval": "I agree and approve.",
    "caring": "I care about you.",
    "joy": "I feel joy.",
    "sadness": "I feel sad.",
    "surprise": "I am surprised.",
    "neutral": "I feel neutral.",
}

# Narrower than the paper's grouping, under which any question is surprise and a bare thanks is admiration.
GROUPS = {
    "admiration": ("admiration", "love", "pride"),
    "approval": ("approval",),
    "caring": ("caring",),
    "joy": ("joy", "amusement", "excitement", "relief"),
    "sadness": ("sadness", "disappointment", "grief", "remorse"),
    "surprise": ("surprise",),
    "neutral": ("neutral", "curiosity", "confusion"),
}

# In the order of their ids.
GOEMOTIONS = (
    "admiration amusement anger annoyance approval caring confusion curiosity desire disappointment disapproval "
    "disgust embarrassment excitement fear gratitude grief joy love nervousness optimism pride realization relief "
    "remorse sadness surprise neutral"
).split()

OTHER = "other"
CLASSES = [*GROUPS, OTHER]


def sentences_of(names: Iterable[str], given: Sequence[str]) -> dict[str, str]:
    """The emotions to train, with their sentences: those `given` as NAME or NAME=SENTENCE, or else all `names`."""
    pairs = [each.partition("=")[::2] for each in given] or [(name, "") for name in names if name != OTHER]
    named = {fold_label(name): sentence.strip() for name, sentence in pairs}
    return {name: sentence or SENTENCES.get(name, f"I feel {name}.") for name, sentence in named.items()}


def class_of(label_id: int) -> int:
    """The index in `CLASSES` of a GoEmotions label."""
    return CLASSES.index(next((name for name, labels in GROUPS.items() if GOEMOTIONS[label_id] in labels), OTHER))
