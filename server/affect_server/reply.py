"""One reply in the making. Its tokens are the truth; the KV cache in Triton can always be rebuilt from them."""

import enum
import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from tokenizers import Tokenizer

from affect_server.prompt import Prompt, Row
from affect_server.text import TextStream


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


@dataclass(frozen=True)
class Request:
    """A request that has been validated and tokenised."""

    prompt: Prompt
    sampling: Sampling
    require_content: bool = False
    dropped_turn_count: int = 0


class Reply:
    def __init__(self, request: Request, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self.id = secrets.randbits(63)  # unique across the orchestrators that share a Triton
        self.request = request
        self.condition = request.prompt.condition_rows()
        self.tokens: list[int] = []
        self.cached = 0  # dialogue tokens that Triton holds; set it to 0 to rebuild the cache
        self.finish: Finish | None = None
        self._end_tokens = end_tokens
        self._text = TextStream(tokenizer, request.sampling.stop)

    def next_rows(self) -> list[Row]:
        """The dialogue rows for the next step.

        A rebuild repeats the first run's steps, a token at a time. One long prefill would round differently, and the
        rest of the reply could change.
        """
        fed = self.cached + 1 - len(self.request.prompt.context) if self.cached else 0
        return self.request.prompt.dialogue_rows(self.tokens[:fed], self.cached)

    def knobs(self) -> tuple[float, ...]:
        """The step's `Knob`s. The draw depends on the seed and the token's index alone."""
        sampling = self.request.sampling
        digest = hashlib.blake2b(f"{sampling.seed}/{len(self.tokens)}".encode(), digest_size=3).digest()
        draw = int.from_bytes(digest) / 2**24  # 24 bits, which fp32 carries exactly
        return sampling.temperature, sampling.top_p, sampling.top_k, sampling.repetition_penalty, self._may_end(), draw

    def advance(self, token: int) -> str:
        """Take the token that the step sampled, and return any new text."""
        context, sampling = self.request.prompt.context, self.request.sampling
        self.cached = self.cached + 1 if self.cached else len(context)
        if self.cached < len(context) + len(self.tokens):
            return ""  # still rebuilding: this token is already known
        owed = self._owed()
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

    def _may_end(self) -> bool:
        return len(self.tokens) >= self.request.sampling.min_tokens and not self._owed()
