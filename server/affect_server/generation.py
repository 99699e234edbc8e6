"""ECCRG at one set of versions: what `Generate` and `StreamGenerate` run on."""

from collections.abc import Sequence
from dataclasses import replace

from affect_server.decoder import PinnedDecoder
from affect_server.errors import AffectError
from affect_server.prompt import Prompt, PromptEncoder
from affect_server.replica import Replica
from affect_server.reply import Finish, Reply, Request, Sampling
from affect_server.repository import ENSEMBLE, PARTS, Manifest, Repository
from affect_server.routing import Versions
from affect_server.scheduler import Limits, Scheduler
from affect_server.tasks import together
from affect_server.tokenizer import read_tokenizer
from affect_server.triton import Triton, ensemble_of

ENOUGH_EMOTION = 5.0  # nats; more would favour replies that pile up stock phrases
CONTEXT_WEIGHT = 0.2


class Generation(PinnedDecoder):
    def __init__(self, repository: Repository, tritons: Sequence[Triton], versions: Versions, limits: Limits) -> None:
        lm_a, ecc_layer, lm_b = (Manifest.load(repository.folder(part, versions[part])) for part in PARTS)
        if limits.max_prompt_tokens + limits.max_output_tokens > lm_a.max_positions:
            raise AffectError(
                "--max-prompt-tokens and --max-output-tokens must add up to at most "
                f"the model's {lm_a.max_positions} positions"
            )
        self.encoder = PromptEncoder(read_tokenizer(repository.folder("lm_a", versions["lm_a"])), ecc_layer.emotions)
        self._end_tokens = frozenset(lm_b.end_tokens)
        longest = self.encoder.max_condition_tokens(limits.max_output_tokens)
        super().__init__(
            repository, tritons, ENSEMBLE, versions, ensemble_of(versions), lambda: Scheduler(limits, longest)
        )
        self.limits = limits

    async def best_first(self, request: Request) -> list[tuple[Reply, str]]:
        """`best_of` replies with their texts, each text once."""
        samplings = map(request.sampling.sibling, range(request.best_of))
        replies = [self.start(replace(request, sampling=sampling)) for sampling in samplings]
        written = dict(zip(await together(map(self.complete, replies)), replies, strict=True))
        texts = list(written)
        if len(texts) > 1:
            merits = dict(zip(texts, await together(map(self._merit, written.values())), strict=True))
            texts.sort(key=merits.__getitem__, reverse=True)
        return [(written[text], text) for text in texts]

    async def _merit(self, reply: Reply) -> tuple[bool, bool, float]:
        """It has the content; it came to an end; and how much likelier the emotion and the context each make it."""
        prompt = reply.request.prompt
        in_context = replace(prompt, content=())
        alone = replace(in_context, context=self.encoder.join([()]))
        prompts = list(dict.fromkeys([in_context, alone, Prompt(alone.context)]))
        scores = await together(self.log_probability(each, reply.tokens) for each in prompts)
        evidence = min(scores[1] - scores[-1], ENOUGH_EMOTION) + CONTEXT_WEIGHT * (scores[0] - scores[1])
        return prompt.progress(reply.tokens)[-1] == len(prompt.content), reply.finish != Finish.MAX_TOKENS, evidence

    async def load_into(self, replica: Replica) -> None:
        await super().load_into(replica)
        if not await replica.triton.is_loaded(self._entry):
            await replica.triton.load_ensemble(self.versions)

    async def probe(self, replica: Replica) -> None:
        """Write a few tokens under a condition, which takes in the cache and the drafter."""
        word, count = self.encoder.encode("a")[:1], min(3, self.limits.max_output_tokens)
        prompt = self.encoder.prompt([word], word, next(iter(self.encoder.emotions), None))
        await self.complete(self.start(Request(prompt, Sampling(seed=0, min_tokens=count, max_tokens=count))), replica)
