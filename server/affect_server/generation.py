"""The flow behind `Generate` and `StreamGenerate`: ECCRG's newest parts, and the engine that drives them."""

from affect_server.engine import Engine
from affect_server.errors import AffectError
from affect_server.release import Release
from affect_server.reply import Request, Sampling
from affect_server.repository import Repository
from affect_server.scheduler import Limits, Scheduler
from affect_server.triton import PinnedEnsemble, Triton


class Generation:
    def __init__(self, repository: Repository, triton: Triton, limits: Limits) -> None:
        self.release = Release.newest(repository)
        if limits.max_prompt_tokens + limits.max_output_tokens > self.release.max_positions:
            raise AffectError(
                f"--max-prompt-tokens and --max-output-tokens must add up to at most "
                f"the model's {self.release.max_positions} positions"
            )
        self.limits = limits
        self.models = [PinnedEnsemble(repository, triton, self.release.versions)]
        max_condition_tokens = self.release.encoder.max_condition_tokens(limits.max_output_tokens)
        self.engine = Engine(Scheduler(limits, max_condition_tokens), self.models[0])
        self.engines = [self.engine]
        self.versions = self.release.versions

    async def probe(self) -> None:
        """Write one token."""
        encoder = self.release.encoder
        request = Request(encoder.prompt([encoder.encode("a")[:1]]), Sampling(seed=0, max_tokens=1))
        await self.engine.complete(self.release.start(request))
