"""Turns a wire request into a `Request` that inner code can trust."""

import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

from affect.v1 import affect_service_pb2 as pb
from affect_server.errors import InvalidRequestError
from affect_server.prompt import MAX_CHARACTERS_PER_TOKEN, PromptEncoder, fold_label
from affect_server.reply import Request, Sampling
from affect_server.scheduler import Limits

MAX_STRENGTH = 2
MAX_NAME_CHARACTERS = 1024
MAX_BEST_OF = 8
MAX_STOP_COUNT = 8
MAX_STOP_CHARACTERS = 64


def validate(message: pb.GenerateRequest | pb.StreamGenerateRequest, encoder: PromptEncoder, limits: Limits) -> Request:
    """Raises `InvalidRequestError`, naming the field, its limit and the value. It never quotes the user's text."""
    sampling = validate_sampling(message.sampling, limits)
    emotion = enum_name("emotion", pb.Emotion, message.emotion, encoder.emotions)
    if message.emotion_name:
        if emotion:
            raise InvalidRequestError("give emotion or emotion_name, not both")
        named = {fold_label(name): name for name in encoder.emotions}
        if not (emotion := named.get(fold_label(message.emotion_name[:MAX_NAME_CHARACTERS]))):
            raise InvalidRequestError(f"emotion_name must be one of {', '.join(encoder.emotions)}; got another")
    strength = message.control_strength if message.HasField("control_strength") else 1.0
    if not 0 <= strength <= MAX_STRENGTH:
        raise InvalidRequestError(f"control_strength must be from 0 to {MAX_STRENGTH}; got {strength:.7g}")
    if not 0 <= message.best_of <= MAX_BEST_OF:
        raise InvalidRequestError(f"best_of must be from 1 to {MAX_BEST_OF}; got {message.best_of}")
    best_of = max(message.best_of, 1) if sampling.temperature else 1
    turns = _turns(message.context, encoder, limits.max_prompt_tokens)
    content = _tokens("content", message.content, encoder.encode_phrase, limits.max_output_tokens)
    if message.require_content and not content:
        raise InvalidRequestError("require_content needs content of at least 1 word; got none")
    if message.require_content and message.content.rstrip().endswith("\ufffd"):  # a stream would hold it back
        raise InvalidRequestError("required content cannot end in U+FFFD, which marks a broken character")
    if message.require_content and len(content) > sampling.max_tokens:
        raise InvalidRequestError(
            f"required content must fit in sampling.max_tokens, {sampling.max_tokens}; got {len(content)} tokens"
        )
    dropped_count = len(message.context) - len(turns)
    return Request(
        encoder.prompt(turns, content, emotion), sampling, message.require_content, dropped_count, strength, best_of
    )


def _turns(context: Sequence[str], encoder: PromptEncoder, max_tokens: int) -> list[tuple[int, ...]]:
    if not context:
        raise InvalidRequestError("context must have at least 1 turn; got none")
    # Two tokens go to opening the dialogue and ending the turn.
    turns = encoder.fit(context, max_tokens) or [
        _tokens(f"context[{len(context) - 1}], the last turn,", context[-1], encoder.encode, max_tokens - 2)
    ]
    for at, turn in enumerate(turns, len(context) - len(turns)):
        if not turn:
            raise InvalidRequestError(f"context[{at}] must have at least 1 word; it is blank")
    return turns


def _tokens(field: str, text: str, encode: Callable[[str], tuple[int, ...]], limit: int) -> tuple[int, ...]:
    if len(text) > MAX_CHARACTERS_PER_TOKEN * limit:
        raise InvalidRequestError(
            f"{field} must be at most {limit} tokens and {MAX_CHARACTERS_PER_TOKEN * limit} characters; "
            f"got {len(text)} characters"
        )
    tokens = encode(text)
    if len(tokens) > limit:
        raise InvalidRequestError(f"{field} must be at most {limit} tokens; got {len(tokens)}")
    return tokens


def enum_name(field: str, kind: Any, value: int, allowed: Collection[str]) -> str | None:
    """The value's name in lower case and without its prefix; None if it is unspecified."""
    if not value:
        return None
    name: str = kind.Name(value).partition("_")[2].lower() if value in kind.values() else str(value)
    if name not in allowed:
        raise InvalidRequestError(f"{field} must be one of {', '.join(allowed)}; got {name}")
    return name


def validate_sampling(message: pb.Sampling, limits: Limits) -> Sampling:
    given = {field.name: value for field, value in message.ListFields()}
    given["stop"] = tuple(message.stop[:MAX_STOP_COUNT])
    given.setdefault("seed", secrets.randbits(53))  # few enough bits to survive JSON in any language
    given.setdefault("max_tokens", limits.max_output_tokens)
    sampling = Sampling(**given)
    ranges = {
        "temperature": (0, 2),
        "top_k": (0, 2**31 - 1),
        "repetition_penalty": (1, 2),
        "seed": (0, 2**63 - 1),
        "max_tokens": (1, limits.max_output_tokens),
        "min_tokens": (0, sampling.max_tokens),
    }
    for name, (low, high) in ranges.items():
        if not low <= getattr(sampling, name) <= high:  # also true for NaN
            raise InvalidRequestError(
                f"sampling.{name} must be from {low} to {high}; got {getattr(sampling, name):.7g}"
            )
    if not 0 < sampling.top_p <= 1:
        raise InvalidRequestError(f"sampling.top_p must be above 0 and at most 1; got {sampling.top_p:.7g}")
    if len(message.stop) > MAX_STOP_COUNT:
        raise InvalidRequestError(f"sampling.stop must have at most {MAX_STOP_COUNT} strings; got {len(message.stop)}")
    for at, stop in enumerate(sampling.stop):
        if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
            raise InvalidRequestError(
                f"sampling.stop[{at}] must have 1 to {MAX_STOP_CHARACTERS} characters; got {len(stop)}"
            )
    return sampling
