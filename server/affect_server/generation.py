"""ECCRG at one set of versions: what `Generate` and `StreamGenerate` run on."""

from affect_server.decoder import PinnedDecoder
from affect_server.errors import AffectError
from affect_server.prompt import PromptEncoder
from affect_server.reply import Reply, Request, Sampling
from affect_server.repository import ENSEMBLE, PARTS, Manifest, Repository
from affect_server.routing import Versions
from affect_server.scheduler import Limits, Scheduler
from affect_server.tokenizer import read_tokenizer
from affect_server.triton import Triton, ensemble_of


class Generation(PinnedDecoder):
    def __init__(self, repository: Repository, triton: Triton, versions: Versions, limits: Limits) -> None:
        lm_a, ecc_layer, lm_b = (Manifest.load(repository.folder(part, versions[part])) for part in PARTS)
        if limits.max_prompt_tokens + limits.max_output_tokens > lm_a.max_positions:
            raise AffectError(
                "--max-prompt-tokens and --max-output-tokens must add up to at most "
                f"the model's {lm_a.max_positions} positions"
            )
        self.encoder = PromptEncoder(read_tokenizer(repository.folder("lm_a", versions["lm_a"])), ecc_layer.emotions)
        self._end_tokens = frozenset(lm_b.end_tokens)
        scheduler = Scheduler(limits, self.encoder.max_condition_tokens(limits.max_output_tokens))
        super().__init__(repository, triton, ENSEMBLE, versions, ensemble_of(versions), scheduler)
        self.limits = limits

    def start(self, request: Request) -> Reply:
        return Reply(request, self.encoder.tokenizer, self._end_tokens)

    async def load(self) -> None:
        await super().load()
        if not await self._triton.is_ready(self._entry):
            await self._triton.load_ensemble(self.versions)

    async def probe(self) -> None:
        """Write a few tokens under a condition, which takes in the cache and the drafter."""
        word, count = self.encoder.encode("a")[:1], min(3, self.limits.max_output_tokens)
        prompt = self.encoder.prompt([word], word, next(iter(self.encoder.emotions), None))
        await self.engine.complete(self.start(Request(prompt, Sampling(seed=0, min_tokens=count, max_tokens=count))))
