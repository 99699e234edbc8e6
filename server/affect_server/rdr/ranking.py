"""Recalls candidates for a dialogue and puts them in order."""

import asyncio
from collections.abc import Sequence

import numpy as np

from affect_server.client import Ranker
from affect_server.rdr.bank import Bank, Candidate
from affect_server.rdr.encoders import Encoder, Matcher
from affect_server.rdr.inputs import Tokens

MATCHER_WEIGHT = 0.02  # of the matchers' mean logit, beside the encoder's cosine


class Ranking:
    def __init__(self, retriever: Encoder, bank: Bank, matchers: dict[str, Matcher], recall_count: int) -> None:
        self.retriever = retriever
        self.rankers = ["encoder", *matchers, "blend"]
        self._bank = bank
        self._matchers = matchers
        self._recall_count = recall_count

    async def rank(
        self, context: Sequence[str], turns: Sequence[Tokens], own: Sequence[str], ranker: Ranker
    ) -> list[Candidate]:
        """The caller's `own` candidates, or else the bank's nearest, best first. `turns` is the context, encoded."""
        candidates = [Candidate(text) for text in dict.fromkeys(own)]
        inputs = self.retriever.inputs
        if not candidates:
            [vector] = await self.retriever.run_rows([inputs.dialogue_row(turns)])
            candidates = self._bank.search(vector, self._recall_count)
        if len(candidates) == 1:
            return candidates
        texts = [candidate.text for candidate in candidates]
        scores = np.array([candidate.similarity for candidate in candidates])
        if own and ranker not in self._matchers:
            vectors = await self.retriever.run_rows(
                [inputs.dialogue_row(turns), *map(inputs.text_row, inputs.encode(texts))]
            )
            scores = (vectors[1:] * vectors[0]).sum(1)
        if matchers := self._chosen(ranker):
            logits = np.mean(await asyncio.gather(*(matcher.score(context, texts) for matcher in matchers)), 0)
            scores = scores + MATCHER_WEIGHT * logits if ranker == "blend" else logits
        return [candidates[at] for at in (-scores).argsort(kind="stable")]

    def matcher_version(self, ranker: Ranker) -> dict[str, int]:
        """For `model_versions`. A blend's matchers go by their architectures."""
        return {
            f"matcher.{matcher.manifest.architecture}" if ranker == "blend" else "matcher": matcher.version
            for matcher in self._chosen(ranker)
        }

    def _chosen(self, ranker: Ranker) -> list[Matcher]:
        return [matcher for name, matcher in self._matchers.items() if ranker in (name, "blend")]
