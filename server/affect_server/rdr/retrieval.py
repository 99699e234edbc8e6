"""The flow behind `Retrieve`, `Rewrite` and `Classify`: its models' newest versions, and the three strategies."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from affect_server.client import Ranker, Strategy
from affect_server.errors import AffectError, OverloadedError
from affect_server.flags import flag
from affect_server.rdr.bank import Bank, Candidate
from affect_server.rdr.delete import DELETE_SHARE
from affect_server.rdr.encoders import MAX_BATCH, Encoder, Matcher
from affect_server.rdr.generator import Generator
from affect_server.rdr.inputs import Tokens
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.ranking import Ranking
from affect_server.rdr.rewriter import Rewriter
from affect_server.reply import Sampling
from affect_server.repository import GENERATORS, Repository, StatelessManifest
from affect_server.triton import PinnedModel, Triton

MAX_CHARACTERS_UNDER_WAY = 2**19  # some ten seconds of work on two cores, far from Triton's time limit


@dataclass(frozen=True, kw_only=True)
class RetrievalSettings:
    ranker: Ranker = flag("what ranks candidates, unless a request says", "blend")
    recall_count: int = flag("candidates to take from the index", 10, low=1, high=MAX_BATCH)
    delete_share: float = flag("share of a sentence's words to delete before a rewrite", DELETE_SHARE, low=0, high=1)
    rewrite_samples: int = flag("rewrites of a sentence to choose from", 8, low=1, high=64)
    max_rewrites: int = flag("candidates that one Retrieve may try to rewrite", 3, low=1)
    max_retrieval_calls: int = flag("most Retrieve, Rewrite and Classify calls under way; more are refused", 256, low=1)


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


class Retrieval:
    def __init__(self, repository: Repository, triton: Triton, settings: RetrievalSettings) -> None:
        self.settings = settings
        self.discriminator, retriever = (
            Encoder(repository, triton, name, repository.versions(name)[-1]) for name in ("discriminator", "retriever")
        )
        newest = {
            StatelessManifest.load(repository.folder("matcher", version)).architecture: version
            for version in repository.versions("matcher")
        }
        self._matchers = {kind: Matcher(repository, triton, "matcher", version) for kind, version in newest.items()}
        self._generators = neutral, affective = [Generator(repository, triton, name) for name in GENERATORS]
        bank = Bank(retriever.folder, self.discriminator.manifest.fingerprint)
        self.ranking = Ranking(retriever, bank, self._matchers, settings.recall_count)
        if settings.ranker not in self.ranking.rankers:
            raise AffectError(f"--ranker is {settings.ranker}, but {repository.root} has no such matcher")
        self.rewriter = Rewriter(
            self.discriminator, neutral, affective, settings.delete_share, settings.rewrite_samples
        )
        always: list[PinnedModel] = [retriever, self.discriminator, *self._generators]
        self.versions = {model.name: model.version for model in always}
        self.models = [*always, *self._matchers.values()]
        self.engines = [generator.engine for generator in self._generators]
        self._call_count = self._character_count = 0

    @contextlib.contextmanager
    def admitted(self, texts: Sequence[str]) -> Iterator[None]:
        """Holds a place for a call that brings these texts to encode. A lone call may bring any number."""
        size = sum(map(len, texts))
        too_much = self._call_count and self._character_count + size > MAX_CHARACTERS_UNDER_WAY
        if too_much or self._call_count >= self.settings.max_retrieval_calls:
            raise OverloadedError(f"the queue is full, with {self._call_count} calls under way; retry shortly")
        self._call_count += 1
        self._character_count += size
        try:
            yield
        finally:
            self._call_count -= 1
            self._character_count -= size

    async def retrieve(self, query: Query) -> Answer:
        ranked = await self.ranking.rank(query.context, query.turns, query.candidates, query.ranker)
        [best] = await self._as_they_are(ranked[:1])
        if query.polarity is None or query.polarity == best.polarity or query.strategy == "base":
            return best
        tries = self.settings.max_rewrites if query.strategy == "rewrite" else 0
        for at, candidate in enumerate(ranked[:tries]):
            if rewrite := await self.rewriter.rewrite(candidate.text, query.polarity, query.sampling):
                return Answer(rewrite.text, query.polarity, candidate, at)
        rest = enumerate(await self._as_they_are(ranked[tries:]), tries)
        return next(
            (answer._replace(skipped_count=at) for at, answer in rest if answer.polarity == query.polarity), best
        )

    async def probe(self) -> None:
        """Run each model once."""
        for encoder in (self.discriminator, self.ranking.retriever):
            await encoder.run_texts(["a"])
        for matcher in self._matchers.values():
            await matcher.score(["a"], ["a"])
        for generator in self._generators:
            await generator.sample(["a"], Polarity.NEUTRAL, Sampling(seed=0, max_tokens=1))

    async def _as_they_are(self, candidates: Sequence[Candidate]) -> list[Answer]:
        polarities = [candidate.polarity for candidate in candidates if candidate.polarity is not None]
        if len(polarities) < len(candidates):
            polarities = list(map(Polarity.of, await self.discriminator.run_texts([each.text for each in candidates])))
        return [Answer(each.text, polarity, each) for each, polarity in zip(candidates, polarities, strict=True)]
