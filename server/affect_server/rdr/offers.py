"""Rewrites sentences: Delete, Generate several times over, and choose.

A sample must be faithful to its source, and the discriminator must pass it, with no clause against the target, and
so must the screener. Of those, the best is close, fluent and clear in polarity.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from affect_server.rdr import vetting
from affect_server.rdr.delete import Deletion, Sentence
from affect_server.rdr.encoders import Encoder
from affect_server.rdr.generator import Generator
from affect_server.rdr.polarity import Logits, Polarity, probabilities
from affect_server.rdr.words import clauses
from affect_server.reply import Sampling
from affect_server.screening import Screen
from affect_server.tasks import together
from affect_server.telemetry import stage

# A rewrite's merit is its closeness to the source, from 0 to 1, plus these shares of its clarity and its fluency.
CLARITY_WEIGHT, ENOUGH_CLARITY = 0.18, 6.0
FLUENCY_WEIGHT = 0.03
RESIDUE_PENALTY = 3  # of clarity, times the probability that the words kept oppose the target
# A rewrite contradicts itself past this probability, if those words also have this share of the source's log-odds.
# A discriminator that learnt from ratings is all but sure even of "value and food".
MAX_RESIDUE, RESIDUE_SHARE = 0.95, 0.6
MAX_DELETIONS = 3


class Offer(NamedTuple):
    text: str
    deleted_words: list[str]
    clarity: float  # the target's log-odds, less the penalty
    merit: float


class Verdicts(dict[str, Logits]):
    """The discriminator's logits for the texts of one call, so that none is classified twice."""

    def __init__(self, discriminator: Encoder) -> None:
        self._discriminator = discriminator

    async def add(self, texts: Iterable[str]) -> None:
        if new := [text for text in dict.fromkeys(texts) if text not in self]:
            with stage("discriminate"):
                self.update(zip(new, await self._discriminator.run_texts(new), strict=True))

    def polarity(self, text: str) -> Polarity:
        return Polarity.of(self[text])


class SentenceRewriter:
    def __init__(
        self, writer: Generator, reader: Generator, verdicts: Verdicts, screen: Screen, target: Polarity
    ) -> None:
        """`reader` scores fluency."""
        self._writer, self._reader = writer, reader
        self._verdicts, self._screen = verdicts, screen
        self._target = target

    async def offers(
        self, work: Sequence[tuple[Sentence, Polarity]], delete_share: float, sample_count: int, sampling: Sampling
    ) -> list[Offer | None]:
        """The best rewrite of each sentence, which has the polarity given with it."""
        return await together(self._offer(*each, delete_share, sample_count, sampling) for each in work)

    async def _delete(self, sentence: Sentence, polarity: Polarity, share: float) -> Deletion:
        """Two affective words cover for each other, so that one may score nothing until the other has gone."""
        deletion, verdicts = Deletion([], [], sentence.text, sentence.text), self._verdicts
        for _ in range(0 if polarity == Polarity.NEUTRAL else MAX_DELETIONS):
            await verdicts.add(variants := sentence.variants(deletion.places))
            deletion = sentence.delete(
                np.stack([verdicts[each] for each in variants]), polarity, share, deletion.places
            )
            await verdicts.add([left := sentence.plain_without(deletion.places)])
            if not self._lingers(sentence, left):
                break
        return deletion

    def _against(self, text: str) -> float:
        """The probability that the text opposes the target."""
        return float(probabilities(self._verdicts[text])[[each.opposes(self._target) for each in Polarity]].sum())

    def _lingers(self, sentence: Sentence, part: str) -> bool:
        """Whether this part of the sentence still has its affect."""
        whole, own = self._verdicts.get(sentence.text, self._verdicts[sentence.source]), self._verdicts[part]
        was = Polarity.of(whole)
        weaker = was.opposes(self._target) and was.log_odds(own) < RESIDUE_SHARE * was.log_odds(whole)
        return self._against(part) > MAX_RESIDUE and not weaker

    async def _offer(
        self, sentence: Sentence, polarity: Polarity, delete_share: float, count: int, sampling: Sampling
    ) -> Offer | None:
        with stage("delete"):
            deletion = await self._delete(sentence, polarity, delete_share)
        remainders = list(dict.fromkeys([deletion.remainder, deletion.lighter]))
        if sampling.temperature:
            remainders = list(itertools.islice(itertools.cycle(remainders), count))
        with stage("generate"):
            samples = await self._writer.sample(remainders, self._target, sampling)
        texts = [
            vetting.recased(sentence, sample)
            for sample in samples
            if vetting.is_faithful(sentence, sample, deletion.strong)
            and not vetting.adds_any(sentence.text, sample, self._writer.fillers)
        ]
        clarities = await self._clarities(sentence, texts)
        with stage("fluency"):
            fluencies = await together(map(self._reader.fluency, clarities))
        offers = []
        for (text, clarity), fluency in zip(clarities.items(), fluencies, strict=True):
            merit = CLARITY_WEIGHT * min(clarity, ENOUGH_CLARITY) + FLUENCY_WEIGHT * fluency
            offers.append(Offer(text, deletion.words, clarity, merit + vetting.closeness(sentence.source, text)))
        for offer in sorted(offers, key=lambda offer: -offer.merit):
            if await self._screen.flags([offer.text]) == [False]:
                return offer
            self._screen.count("rewrite")
        return None

    async def _clarities(self, sentence: Sentence, texts: Sequence[str]) -> dict[str, float]:
        """Of the texts that pass."""
        verdicts, target = self._verdicts, self._target
        residues = {text: vetting.residue(sentence.source, text) for text in texts}
        parts = {text: each if len(each := clauses(text)) > 1 else [] for text in texts}
        await verdicts.add(itertools.chain(texts, residues.values(), *parts.values()))
        return {
            text: float(target.log_odds(verdicts[text])) - RESIDUE_PENALTY * self._against(rest)
            for text, rest in residues.items()
            if verdicts.polarity(text) == target
            and not self._lingers(sentence, rest)
            and not any(verdicts.polarity(part).opposes(target) for part in parts[text])
        }
