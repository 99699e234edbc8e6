"""Loss weights for the few tokens that obey the condition, or take up the context's topic.

In a true reply the condition agrees with the context, and decides a token or two out of twenty. Trained on all tokens
alike, the ECC-layer learns it slowly and then lets the context overrule it. Weighting a token by w makes the trained
model favour it w times, so the weights below both speed up learning and strengthen the control.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from affect_server.prompt import Column, Role
from affect_training.eccrg import Batch, Segment
from affect_training.topics import damped

PRIOR_COUNT = 20  # a token seen much less often than this is taken to say nothing of emotion
MAX_WEIGHT = 12
OPENING_SHARE = 0.6  # of the emotion's emphasis, for the first token; or every reply would open with "Wow" or "lol"
LATE_TOKENS = 8
EARLY_END_PENALTY = 4
# A layer that favours the context's words goes on favouring them once they are said, and answers "hello hello hello".
REPEAT_PENALTY = 2  # times the topic's emphasis
LEADERS = 16  # likeliest tokens that are checked for that
RELATED = 0.2  # the overlap of two words that are only on one topic


def emotion_evidence(replies_by_emotion: Sequence[Sequence[Sequence[int]]], vocabulary_size: int) -> Tensor:
    """Naive Bayes: the log-odds that each token lends each emotion, [vocabulary, emotions]."""
    counts = torch.stack(
        [
            torch.tensor([token for reply in replies for token in set(reply)]).bincount(minlength=vocabulary_size)
            for replies in replies_by_emotion
        ],
        1,
    ).float()
    rates = counts / counts.sum(0)
    shares = rates / rates.sum(1, keepdim=True).clamp(min=1e-12)
    seen = counts.sum(1, keepdim=True)
    return ((seen * shares + PRIOR_COUNT / counts.shape[1]) / (seen + PRIOR_COUNT)).log()


def emotion_gains(reply: Segment, targets: Tensor, evidence: Tensor) -> Tensor:
    """By how many nats each target makes the requested emotion likelier.

    Once the reply has shown the emotion there is nothing left to gain, so repeating it is not favoured.
    """
    lent = reply.pad(evidence[targets])
    after = lent.cumsum(1)
    gains = reply.pack(after.log_softmax(-1) - (after - lent).log_softmax(-1))  # [tokens, emotions]
    asked = reply.rows[:, Column.EMOTION]
    return gains.gather(1, (asked - 1).clamp(min=0)[:, None])[:, 0] * (asked > 0)


def topic_gains(batch: Batch, targets: Tensor, vectors: Tensor) -> Tensor:
    """How much each target adds to the cosine of the reply with its context. A word said twice adds little."""
    context = damped(batch.context.pad(vectors[batch.context.rows[:, Column.TOKEN]]).sum(1, keepdim=True))
    cosines = (damped(batch.reply.pad(vectors[targets]).cumsum(1)) * context).sum(-1, keepdim=True)
    return batch.reply.pack(cosines.diff(dim=1, prepend=torch.zeros_like(cosines[:, :1])))[:, 0]


def repeat_chances(reply: Segment, log_probabilities: Tensor, targets: Tensor, vectors: Tensor) -> Tensor:
    """The chance of wrongly saying again a word of weight that the reply has said, in any casing."""
    said = reply.pack(reply.pad(vectors[targets]).cumsum(1)) - vectors[targets]
    chances, leaders = log_probabilities.topk(LEADERS)
    overlaps = ((vectors[leaders] * said[:, None]).sum(-1) - RELATED).clamp(0, 1)
    return (chances.exp() * overlaps * (leaders != targets[:, None])).sum(1)


@dataclass(frozen=True)
class Emphasis:
    evidence: Tensor
    topic_vectors: Tensor
    emotion: float
    content: float
    topic: float
    end_token: int

    def token_losses(self, batch: Batch, logits: Tensor, targets: Tensor) -> Tensor:
        """Each target's weighted surprisal, plus penalties for the chances of repeating and of ending too soon."""
        pairs = torch.stack([targets, torch.full_like(targets, self.end_token)], 1)
        log_probabilities = logits.float().log_softmax(-1)
        chosen, ending = log_probabilities.gather(1, pairs).unbind(1)
        reply, role = batch.reply, batch.reply.rows[:, Column.ROLE]
        starts = (role == Role.PENDING) & (targets == reply.rows[:, Column.CUE])
        lateness = 1 + reply.offsets / LATE_TOKENS  # or a reply would ramble on without starting
        opening = torch.where(reply.offsets == 0, OPENING_SHARE, 1)
        gains = self.emotion * opening * emotion_gains(reply, targets, self.evidence)
        gains = gains + self.topic * topic_gains(batch, targets, self.topic_vectors)
        weights = gains.exp().clamp(max=MAX_WEIGHT) + self.content * starts * lateness
        owed = (role == Role.PENDING) | (role == Role.SAYING)
        repeats = repeat_chances(reply, log_probabilities, targets, self.topic_vectors)
        penalties = EARLY_END_PENALTY * self.content * owed * ending.exp() + REPEAT_PENALTY * self.topic * repeats
        return penalties - weights * chosen
