"""Gives a text a polarity, a sentence at a time.

1. Classify the text and its sentences. Those that oppose the target must change; if none does, one neutral one will.
2. Have `SentenceRewriter` offer a rewrite of each, and classify the whole again.
3. Unless that is clearly of the target polarity, go round again with more effort, taking in the other neutral
   sentences too. Each sentence keeps its best offer so far.
"""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from affect_server import telemetry
from affect_server.rdr.delete import Sentence
from affect_server.rdr.encoders import Encoder
from affect_server.rdr.generator import Generator
from affect_server.rdr.inputs import MAX_TEXT_TOKENS
from affect_server.rdr.offers import Offer, SentenceRewriter, Verdicts
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.words import Span, sentence_spans
from affect_server.reply import Sampling
from affect_server.screening import Screen

MAX_AT_ONCE = 8  # texts; more would only share the same steps, and all would finish late
# For each round: factors for the words deleted and for the samples drawn, and the clarity that ends the search.
ROUNDS = ((1, 1, 3.0), (1, 2, 4.0), (2, 2, 4.0))
NEUTRAL_BAR = 0.5  # of those clarities: a classifier is seldom as sure that a text has no sentiment
WARMING = 0.2  # added to the temperature in each later round, unless it is 0


class Rewrite(NamedTuple):
    text: str
    deleted_words: list[str]


@dataclasses.dataclass(frozen=True)
class Rewriter:
    discriminator: Encoder
    neutral: Generator
    affective: Generator
    screen: Screen
    delete_share: float
    sample_count: int
    turn: asyncio.Semaphore  # of `MAX_AT_ONCE`, shared among all calls

    async def rewrite(self, text: str, target: Polarity, sampling: Sampling) -> Rewrite | None:
        """A text that the discriminator gives the target polarity, which may be `text` itself, or else None."""
        generator = self.neutral if target == Polarity.NEUTRAL else self.affective
        with telemetry.stage("rewrite"):
            result = await self._rewrite(text, target, sampling, generator)
        outcome = "failed" if not result else "unchanged" if result.text == text else "rewritten"
        telemetry.REWRITES.labels(*generator.labels, outcome).inc()
        return result

    async def _rewrite(self, text: str, target: Polarity, sampling: Sampling, generator: Generator) -> Rewrite | None:
        verdicts = Verdicts(self.discriminator)
        spans = sentence_spans(text, generator.fits)
        sentences = [Sentence(text[start:end], generator.encoder) for start, end in spans]
        await verdicts.add([text, *(sentence.source for sentence in sentences)])
        if verdicts.polarity(text) == target:
            return Rewrite(text, [])
        wrong, plain = _sort_out(text, sentences, target, verdicts)
        writer = SentenceRewriter(generator, self.neutral, verdicts, self.screen, target)
        best: dict[int, Offer] = {}
        passed = None
        async with self.turn:
            for number, (more_deleted, more_samples, bar) in enumerate(ROUNDS):
                bar *= NEUTRAL_BAR if target == Polarity.NEUTRAL else 1
                chosen = wrong | plain if number else wrong or dict(list(plain.items())[:1])
                work = [at for at in chosen if at not in best or best[at].clarity < bar]
                warmer = sampling.temperature and sampling.temperature + number * WARMING
                offers = await writer.offers(
                    [(sentences[at], chosen[at]) for at in work],
                    more_deleted * self.delete_share,
                    more_samples * self.sample_count,
                    dataclasses.replace(sampling, seed=sampling.seed ^ number, temperature=warmer),
                )
                for at, offer in zip(work, offers, strict=True):
                    if offer and (at not in best or offer.merit > best[at].merit):
                        best[at] = offer
                result = _joined(text, spans, best)
                if best and wrong.keys() <= best.keys() and await self._passes(result.text, target, verdicts):
                    passed = result
                    if target.log_odds(verdicts[result.text]) >= bar and all(best[at].clarity >= bar for at in wrong):
                        break
        return passed

    async def _passes(self, text: str, target: Polarity, verdicts: Verdicts) -> bool:
        if len(self.discriminator.inputs.encode([text])[0]) > MAX_TEXT_TOKENS:  # `Classify` could not confirm it
            return False
        await verdicts.add([text])
        return verdicts.polarity(text) == target and await self.screen.flags([text]) == [False]


def _sort_out(
    text: str, sentences: Sequence[Sentence], target: Polarity, verdicts: Verdicts
) -> tuple[dict[int, Polarity], dict[int, Polarity]]:
    """The sentences that must change and those that may, nearest to the target first, each with its polarity."""
    whole = verdicts.polarity(text)
    order = sorted(range(len(sentences)), key=lambda at: -float(target.log_odds(verdicts[sentences[at].source])))
    found = {at: verdicts.polarity(sentences[at].source) for at in order}
    wrong = {at: polarity for at, polarity in found.items() if polarity.opposes(target)}
    if whole == Polarity.NEUTRAL:  # then it loses no words
        wrong = dict.fromkeys(wrong, whole)
    elif not wrong:
        wrong = dict.fromkeys(order[-1:], whole)
    return wrong, {at: polarity for at, polarity in found.items() if polarity != target and at not in wrong}


def _joined(text: str, spans: Sequence[Span], offers: dict[int, Offer]) -> Rewrite:
    for at in sorted(offers, reverse=True):
        text = text[: spans[at][0]] + offers[at].text + text[spans[at][1] :]
    return Rewrite(text, [word for at in sorted(offers) for word in offers[at].deleted_words])
