"""Holds back abusive text.

A reply is flagged if the screener flags the whole of it. A stream is also screened at every few words, and releases
the longest start that has passed. A flagged reply keeps just that start, so a stream and a whole reply agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from affect_server import telemetry
from affect_server.flags import flag
from affect_server.rdr.encoders import Encoder
from affect_server.rdr.inputs import SCREENED_TOKENS

OVERLAP = 16  # tokens that the windows of a long text share
WORDS_AT_ONCE = 4
# So many words, once another has begun. More text never moves an earlier match. An ideograph counts as a word.
_WORDS = regex.compile(rf"(?>\s*(?:[^\s\p{{Ideographic}}]{{1,24}}|\S)){{{WORDS_AT_ONCE}}}(?=\s*\S)")


@dataclass(frozen=True, kw_only=True)
class ScreenSettings:
    screen: bool = flag("hold back abusive replies", True)
    screen_threshold: float = flag("the screener's score from which text is flagged", 0.3, low=0.001, high=0.999)
    language: str = flag("the replies' language, which the screener must be for", "en")


class Screen:
    """The screener's verdicts for one call, so that no window of text is sent twice. Without one, all text passes."""

    def __init__(self, screener: Encoder | None, threshold: float) -> None:
        self._screener = screener
        self._bar = float(np.log(threshold / (1 - threshold)))
        self._verdicts: dict[tuple[int, ...], bool] = {}

    @property
    def active(self) -> bool:
        return self._screener is not None

    async def flags(self, texts: Sequence[str]) -> list[bool]:
        if not self._screener:
            return [False] * len(texts)
        stride = SCREENED_TOKENS - OVERLAP
        windows = [
            [tuple(tokens[at : at + SCREENED_TOKENS]) for at in range(0, max(len(tokens) - OVERLAP, 1), stride)]
            for tokens in await self._screener.encode(texts)
        ]
        if new := list(dict.fromkeys(each for own in windows for each in own if each not in self._verdicts)):
            with telemetry.stage("screen"):
                logits = await self._screener.run_tokens(list(map(list, new)))
            self._verdicts.update(zip(new, (logits[:, 0] >= self._bar).tolist(), strict=True))
        return [any(self._verdicts[each] for each in own) for own in windows]

    def count(self, kind: str, number: int = 1) -> None:
        if self._screener and number:
            telemetry.FLAGGED.labels(*self._screener.labels, kind).inc(number)


class ScreenedReply:
    def __init__(self, screen: Screen) -> None:
        self.flagged = False
        self._screen = screen
        self._text = ""
        self._released = 0

    async def add(self, piece: str, last: bool) -> str:
        """Take more of the reply, and return what may now be released."""
        if not self._screen.active:
            return piece
        self._text += piece
        ends = [match.end() for match in _WORDS.finditer(self._text, self._released)]
        tried = [len(self._text)] if last else ends[-1:]
        if not (passed := await self._passing(tried)) and last:
            self.flagged = True
            self._screen.count("reply")
            passed = await self._passing(ends)
        start, self._released = self._released, max(passed, default=self._released)
        return self._text[start : self._released]

    async def _passing(self, ends: list[int]) -> list[int]:
        flags = await self._screen.flags([self._text[:end] for end in ends]) if ends else []
        return [end for end, flagged in zip(ends, flags, strict=True) if not flagged]
