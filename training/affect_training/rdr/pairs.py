"""Context and reply pairs, for the retriever and the matchers."""

import itertools
import random
from typing import NamedTuple

from affect_server.rdr.inputs import DIALOGUE_TOKENS, InputEncoder, Tokens, recent_turns
from affect_training.batches import length_batches
from affect_training.language_model import DialogueSettings

MAX_TURN_TOKENS = DIALOGUE_TOKENS // 2


class Pair(NamedTuple):
    context: list[Tokens]
    reply: Tokens

    def context_length(self) -> int:
        return sum(map(len, self.context))


def _draw_pairs(settings: DialogueSettings, encoder: InputEncoder, count: int) -> list[list[Pair]]:
    """For each file, its share of `count` pairs. None comes twice until all have come."""
    rng, drawn = random.Random(settings.seed), []
    for dialogues, share in settings.read():
        places = [(turns, at) for turns in dialogues for at in range(1, len(turns))]
        wanted, pairs = round(share * count), list[Pair]()
        while len(pairs) < wanted:
            for turns, at in rng.sample(places, min(len(places), wanted - len(pairs))):
                *context, reply = (turn[:MAX_TURN_TOKENS] for turn in encoder.encode(turns[max(at - 5, 0) : at + 1]))
                pairs.append(Pair(list(recent_turns(context)), reply))
        drawn.append(pairs)
    return drawn


def pair_batches(settings: DialogueSettings, encoder: InputEncoder, size: int, steps: int) -> list[list[Pair]]:
    """Each batch is from one file, so that a reply cannot be told from the others by its style alone."""
    batches = [
        batch
        for pairs in _draw_pairs(settings, encoder, size * steps)
        for batch in length_batches(pairs, Pair.context_length, size, -(-len(pairs) // size), settings.seed)
    ]
    random.Random(settings.seed).shuffle(batches)
    return list(itertools.islice(itertools.cycle(batches), steps))
