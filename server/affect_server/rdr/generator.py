"""The orchestrator's side of a generator: samples rewrites of a sentence through the engine that ECCRG also uses."""

import dataclasses
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

from affect_server.decoder import PinnedDecoder
from affect_server.prompt import Prompt, PromptEncoder
from affect_server.rdr.delete import GAP, MAX_SENTENCE_TOKENS, TARGETS, rewrite_prompt
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.words import folded_words
from affect_server.replica import Replica
from affect_server.reply import Finish, Reply, Request, Sampling
from affect_server.repository import Manifest, Repository
from affect_server.routing import Versions, members
from affect_server.scheduler import Limits, Scheduler
from affect_server.step import MAX_DRAFTS
from affect_server.tasks import together
from affect_server.tokenizer import read_tokenizer
from affect_server.triton import Triton

LIMITS = Limits(max_prompt_tokens=3 * MAX_SENTENCE_TOKENS, max_running=64, draft_tokens=24)
NATS_PER_TOKEN = 4


class CopyingReply(Reply):
    """Drafts from its own prompt, since a rewrite is mostly a copy of it."""

    def __init__(self, request: Request, tokenizer: Tokenizer, end_tokens: Collection[int], gap: int) -> None:
        super().__init__(request, tokenizer, end_tokens)
        self._source = request.prompt.context[1:-1]
        self._gap = gap
        self._copied = 0  # how far into the source the reply has come

    def advance(self, sampled: list[int], proposed: list[int], log_probability: float = 0.0) -> str:
        for token in sampled:
            if token in (near := self._source[self._copied : self._copied + MAX_DRAFTS]):
                self._copied += near.index(token) + 1
        ahead = [*self._source[self._copied : self._copied + MAX_DRAFTS], self._gap]
        return super().advance(sampled, ahead[: ahead.index(self._gap)], log_probability)


class Generator(PinnedDecoder):
    def __init__(self, repository: Repository, tritons: Sequence[Triton], unit: str, versions: Versions) -> None:
        [version] = members(versions)
        super().__init__(repository, tritons, unit, versions, version, lambda: Scheduler(LIMITS, 0))
        folder = repository.folder(*version)
        self.encoder = PromptEncoder(read_tokenizer(folder), {})
        self.targets = TARGETS[unit]
        manifest = Manifest.load(folder)
        self.fillers = frozenset(folded_words(" ".join(manifest.fillers)))
        self._end_tokens = frozenset(manifest.end_tokens)
        [self._gap] = self.encoder.tokenizer.encode(GAP, add_special_tokens=False).ids

    async def probe(self, replica: Replica) -> None:
        prompt = rewrite_prompt(self.encoder, "a", self.targets[-1])
        await self.complete(self.start(Request(prompt, Sampling(seed=0, min_tokens=2, max_tokens=2))), replica)

    def fits(self, sentence: str) -> bool:
        return max(len(self.encoder.encode(text)) for text in (sentence, sentence.lower())) <= MAX_SENTENCE_TOKENS

    async def sample(self, remainders: Sequence[str], target: Polarity, sampling: Sampling) -> list[str]:
        """One try for each remainder, each with a seed of its own. Those that did not come to an end are left out."""
        replies = []
        for at, remainder in enumerate(remainders):
            prompt = rewrite_prompt(self.encoder, remainder, target)
            room = max(2 * len(prompt.context) + 4, sampling.min_tokens + 1)  # a longer one has run away
            own = dataclasses.replace(sampling.sibling(at), max_tokens=min(sampling.max_tokens, room))
            if len(prompt.context) <= LIMITS.max_prompt_tokens:
                replies.append(CopyingReply(Request(prompt, own), self.encoder.tokenizer, self._end_tokens, self._gap))
        texts = await together(map(self.complete, replies))
        return [text.strip() for text, reply in zip(texts, replies, strict=True) if reply.finish == Finish.END_OF_TURN]

    async def fluency(self, text: str) -> float:
        """The text's log-probability with no prompt, less what so many tokens cost in ordinary text.

        The odds that a rewrite had when it was sampled would not do: copying costs nothing, even where it reads badly.
        """
        tokens = self.encoder.encode(text)[: LIMITS.max_prompt_tokens]
        return await self.log_probability(Prompt(self.encoder.join([])), tokens) + NATS_PER_TOKEN * len(tokens)
