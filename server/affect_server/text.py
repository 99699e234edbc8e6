"""Turns a reply's tokens into text as they come."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    """Holds back the bytes of an unfinished character, and whatever might turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._held = ""
        self._started = False

    def push(self, token: int, may_stop: bool) -> str:
        """The text that is now certain. Sets `stopped` if it runs up to a stop string."""
        text = self._held + (self._decoder.step(self._tokenizer, token) or "")
        if not self._started:
            text = text.lstrip()  # every turn is encoded with a leading space
            self._started = bool(text)
        end = len(text)
        if may_stop and self._stops:
            if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
                self.stopped, self._held = True, ""
                return text[: min(found)]
            end = next((at for at in range(end) if any(stop.startswith(text[at:]) for stop in self._stops)), end)
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """What was held back, less the bytes of a character that was never finished."""
        text, self._held = self._held, ""
        return text
