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
MAX_RESIDUE = 0.95  # past this probability, a rewrite contradicts itself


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
        variants = [[] if polarity == Polarity.NEUTRAL else sentence.variants() for sentence, polarity in work]
        with stage("delete"):
            await self._verdicts.add(itertools.chain(*variants))
        calls = []
        for (sentence, polarity), texts in zip(work, variants, strict=True):
            deletion = Deletion([], [], sentence.text, sentence.text)
            if texts:
                deletion = sentence.delete(np.stack([self._verdicts[text] for text in texts]), polarity, delete_share)
            calls.append(self._offer(sentence, deletion, sample_count, sampling))
        return await together(calls)

    async def _offer(self, sentence: Sentence, deletion: Deletion, count: int, sampling: Sampling) -> Offer | None:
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
        against = [polarity for polarity in Polarity if polarity.opposes(target)]
        left = {text: float(probabilities(verdicts[rest])[against].sum()) for text, rest in residues.items()}
        return {
            text: float(target.log_odds(verdicts[text])) - RESIDUE_PENALTY * share
            for text, share in left.items()
            if verdicts.polarity(text) == target
            and share <= MAX_RESIDUE
            and not any(verdicts.polarity(part) in against for part in parts[text])
        }
