"""One reply in the making. Its tokens are the truth; the KV cache in Triton can always be rebuilt from them."""

import enum
import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from affect_server.prompt import Prompt, Row
from affect_server.text import TextStream

SEED_STRIDE = 0x9E3779B97F4A7C15


class Finish(enum.Enum):
    END_OF_TURN = enum.auto()
    MAX_TOKENS = enum.auto()
    STOP = enum.auto()


@dataclass(frozen=True)
class Sampling:
    seed: int
    max_tokens: int
    min_tokens: int = 1
    temperature: float = 0.7
    top_p: float = 0.9
    top_k: int = 0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()

    def sibling(self, number: int) -> Sampling:
        """For one of several samples. The first has this seed."""
        return replace(self, seed=(self.seed + number * SEED_STRIDE) % 2**63)


@dataclass(frozen=True)
class Request:
    """A request that has been validated and tokenised."""

    prompt: Prompt
    sampling: Sampling
    require_content: bool = False
    dropped_turn_count: int = 0
    control_strength: float = 1.0
    best_of: int = 1
    scoring: bool = False


class Reply:
    def __init__(self, request: Request, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self.id = secrets.randbits(63)  # unique across the orchestrators that share a Triton
        self.request = request
        self.condition = request.prompt.condition_rows()
        self.tokens: list[int] = []
        self.cached = 0  # dialogue tokens that Triton holds; at 0, the next step is a prefill
        self.finish: Finish | None = None
        self.log_probability = 0.0  # of the tokens that it had at its last prefill, if it is scoring
        self.failure_count = 0  # of steps, since its last token
        self.started_at = self.first_token_at = self.last_token_at = 0.0
        self._proposed: list[int] = []
        self._end_tokens = end_tokens
        self._text = TextStream(tokenizer, request.sampling.stop)

    def prefill_size(self) -> int:
        return len(self.condition) + len(self.request.prompt.context) + len(self.tokens)

    def next_rows(self, max_drafts: int) -> tuple[list[Row], int]:
        """The dialogue rows for the next step, and how many of them are drafts."""
        # While content is owed, each token changes what the next may be, so they are taken one at a time.
        room = 0 if self._owed() else self.request.sampling.max_tokens - len(self.tokens) - 1
        drafts = self._proposed[: min(max_drafts, room)]
        return self.request.prompt.dialogue_rows(self.tokens + drafts, self.cached), len(drafts)

    def min_tokens(self) -> int:
        """The length below which the next step must not end the reply."""
        return self.request.sampling.max_tokens if self._owed() else self.request.sampling.min_tokens

    def advance(self, sampled: list[int], proposed: list[int], log_probability: float = 0.0) -> str:
        """Take a step's tokens, as far as the reply's end, and return any new text."""
        if not self.cached:
            self.log_probability = log_probability
        text = "".join(self._take(token) for token in sampled if not self.finish)
        self.cached = len(self.request.prompt.context) + len(self.tokens) - 1
        self._proposed = proposed
        return text

    def _take(self, token: int) -> str:
        sampling, owed = self.request.sampling, self._owed()
        if owed and sampling.max_tokens - len(self.tokens) <= len(self.request.prompt.content):
            token = owed[0]
        if token in self._end_tokens:
            self.finish = Finish.END_OF_TURN
            return self._text.flush()
        self.tokens.append(token)
        text = self._text.push(token, may_stop=len(self.tokens) >= sampling.min_tokens and not owed)
        if self._text.stopped:
            self.finish = Finish.STOP
        elif len(self.tokens) == sampling.max_tokens:
            self.finish = Finish.MAX_TOKENS
            text += self._text.flush()
        return text

    def _owed(self) -> tuple[int, ...]:
        """The required content that the reply has yet to say."""
        prompt = self.request.prompt
        return prompt.content[prompt.progress(self.tokens)[-1] :] if self.request.require_content else ()
