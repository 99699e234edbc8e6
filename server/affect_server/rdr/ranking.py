"""Recalls candidates for a dialogue and puts them in order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from affect_server.client import Ranker
from affect_server.rdr.bank import Candidate
from affect_server.rdr.encoders import Matcher, Retriever
from affect_server.rdr.inputs import Tokens
from affect_server.tasks import together
from affect_server.telemetry import stage

MATCHER_WEIGHT = 0.02  # of the matchers' mean logit, beside the encoder's cosine


class Ranking:
    def __init__(self, retriever: Retriever, matchers: dict[str, Matcher], recall_count: int, labeller: str) -> None:
        """`matchers` go by their architectures. `labeller` is the fingerprint of the discriminator in use."""
        self.retriever = retriever
        self.rankers = ["encoder", *matchers, "blend"]
        self._labeller = labeller
        self._matchers = matchers
        self._recall_count = recall_count

    async def rank(
        self, context: Sequence[str], turns: Sequence[Tokens], own: Sequence[str], ranker: Ranker
    ) -> list[Candidate]:
        """The caller's `own` candidates, or else the bank's nearest, best first. `turns` is the context, encoded."""
        candidates = [Candidate(text) for text in dict.fromkeys(own)]
        inputs = self.retriever.inputs
        if not candidates:
            with stage("recall"):
                [vector] = await self.retriever.run_rows([inputs.dialogue_row(turns)])
                candidates = self.retriever.bank.search(vector, self._recall_count, self._labeller)
        if len(candidates) == 1:
            return candidates
        texts = [candidate.text for candidate in candidates]
        scores: NDArray[np.floating] = np.array([candidate.similarity for candidate in candidates])
        if own and ranker not in self._matchers:
            with stage("encode"):
                rows = [inputs.dialogue_row(turns), *map(inputs.text_row, await self.retriever.encode(texts))]
                vectors = await self.retriever.run_rows(rows)
            scores = (vectors[1:] * vectors[0]).sum(1)
        if matchers := self._chosen(ranker):
            with stage("match"):
                logits = np.mean(await together(matcher.score(context, texts) for matcher in matchers), 0)
            scores = scores + MATCHER_WEIGHT * logits if ranker == "blend" else logits
        return [candidates[at] for at in (-scores).argsort(kind="stable")]

    def matcher_version(self, ranker: Ranker) -> dict[str, int]:
        """For `model_versions`. A blend's matchers go by their architectures."""
        return {
            matcher.unit if ranker == "blend" else "matcher": matcher.versions["matcher"]
            for matcher in self._chosen(ranker)
        }

    def _chosen(self, ranker: Ranker) -> list[Matcher]:
        return [matcher for name, matcher in self._matchers.items() if ranker in (name, "blend")]
