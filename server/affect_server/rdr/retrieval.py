"""The flow behind `Retrieve` and `Rewrite`, on the versions that one call was given, and the three strategies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from affect_server.client import Ranker, Strategy
from affect_server.flags import flag
from affect_server.rdr.bank import Candidate
from affect_server.rdr.delete import DELETE_SHARE
from affect_server.rdr.inputs import Tokens
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.ranking import Ranking
from affect_server.rdr.rewriter import Rewriter
from affect_server.reply import Sampling
from affect_server.stateless import MAX_BATCH
from affect_server.telemetry import stage


@dataclass(frozen=True, kw_only=True)
class RetrievalSettings:
    ranker: Ranker = flag("what ranks candidates, unless a request says", "blend")
    recall_count: int = flag("candidates to take from the index", 10, low=1, high=MAX_BATCH)
    delete_share: float = flag("share of a sentence's words to delete before a rewrite", DELETE_SHARE, low=0, high=1)
    rewrite_samples: int = flag("rewrites of a sentence to choose from", 8, low=1, high=64)
    max_rewrites: int = flag("candidates that one Retrieve may try to rewrite", 3, low=1)
    max_retrieval_calls: int = flag("most calls under way that may rewrite, and most that do not", 256, low=1)


@dataclass(frozen=True)
class Query:
    """A request that has been validated."""

    context: Sequence[str]  # the turns that are read
    turns: Sequence[Tokens]  # the same, encoded for the retriever
    candidates: Sequence[str]
    polarity: Polarity | None
    strategy: Strategy
    ranker: Ranker
    sampling: Sampling


class Answer(NamedTuple):
    text: str
    polarity: Polarity
    source: Candidate
    skipped_count: int = 0


@dataclass(frozen=True)
class Retrieval:
    ranking: Ranking
    rewriter: Rewriter
    settings: RetrievalSettings
    _flagged: set[Candidate] = field(default_factory=set)

    async def retrieve(self, query: Query) -> tuple[Answer | None, list[Candidate]]:
        """The answer, or None if the screener flags every candidate; and the candidates, best first."""
        ranked = await self.ranking.rank(query.context, query.turns, query.candidates, query.ranker)
        answer = await self._choose(ranked, query)
        passed_over = ranked[: ranked.index(answer.source)] if answer else ranked
        self.rewriter.screen.count("candidate", sum(each in self._flagged for each in passed_over))
        return answer and answer._replace(skipped_count=len(passed_over)), ranked

    async def _choose(self, ranked: Sequence[Candidate], query: Query) -> Answer | None:
        if not (first := await self._clean(ranked, 1)):
            return None
        [best] = await self._as_they_are(first)
        if query.polarity is None or query.polarity == best.polarity or query.strategy == "base":
            return best
        for count in range(self.settings.max_rewrites if query.strategy == "rewrite" else 0):
            for candidate in (await self._clean(ranked, count + 1))[count:]:
                if rewrite := await self.rewriter.rewrite(candidate.text, query.polarity, query.sampling):
                    return await self._or_stored(Answer(rewrite.text, query.polarity, candidate), ranked, query)
        return next(iter(await self._fitting(ranked, query.polarity)), best)

    async def _or_stored(self, rewrite: Answer, ranked: Sequence[Candidate], query: Query) -> Answer:
        """A later reply that has the polarity as it stands, if that now ranks above the rewrite."""
        rivals = await self._fitting(ranked[: self.settings.recall_count], rewrite.polarity)
        answers = {each.text: each for each in (rewrite, *rivals)}
        [winner, *_] = await self.ranking.rank(query.context, query.turns, list(answers), query.ranker)
        return answers[winner.text]

    async def _fitting(self, ranked: Sequence[Candidate], polarity: Polarity) -> list[Answer]:
        """The first that has the polarity already, if any has."""
        fitting = [answer.source for answer in await self._as_they_are(ranked) if answer.polarity == polarity]
        return [Answer(each.text, polarity, each) for each in await self._clean(fitting, 1)]

    async def _clean(self, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
        """The first so many that the screener passes. Later ones are not screened."""
        clean: list[Candidate] = []
        for candidate in candidates:
            if await self.rewriter.screen.flags([candidate.text]) == [True]:
                self._flagged.add(candidate)
            else:
                clean.append(candidate)
            if len(clean) == count:
                break
        return clean

    async def _as_they_are(self, candidates: Sequence[Candidate]) -> list[Answer]:
        polarities = [candidate.polarity for candidate in candidates if candidate.polarity is not None]
        if len(polarities) < len(candidates):
            with stage("discriminate"):
                logits = await self.rewriter.discriminator.run_texts([each.text for each in candidates])
            polarities = list(map(Polarity.of, logits))
        return [Answer(each.text, polarity, each) for each, polarity in zip(candidates, polarities, strict=True)]
