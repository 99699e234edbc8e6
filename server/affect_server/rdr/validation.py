"""Checks this flow's wire requests. Errors name the field, its limit and the value, and never quote the text."""

import typing
from collections.abc import Sequence
from typing import Any

from affect.v1 import affect_service_pb2 as pb
from affect_server.client import Strategy
from affect_server.errors import InvalidRequestError
from affect_server.rdr.encoders import Encoder
from affect_server.rdr.generator import LIMITS
from affect_server.rdr.inputs import Tokens
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.retrieval import Query, Retrieval
from affect_server.reply import Sampling
from affect_server.stateless import MAX_BATCH
from affect_server.validation import enum_name, validate_sampling

POLARITIES = [polarity.name.lower() for polarity in Polarity]


def retrieve_query(message: pb.RetrieveRequest, flow: Retrieval) -> Query:
    strategy: Any = enum_name("strategy", pb.Strategy, message.strategy, typing.get_args(Strategy)) or "rewrite"
    ranker: Any = enum_name("ranker", pb.Ranker, message.ranker, flow.ranking.rankers) or flow.settings.ranker
    polarity, sampling = _polarity(message.polarity), validate_sampling(message.sampling, LIMITS)
    turns = flow.ranking.retriever.inputs.checked_turns(message.context, "context")
    _check_count("candidates", message.candidates, 0)
    for model in (flow.ranking.retriever, flow.rewriter.discriminator):
        model.inputs.checked(message.candidates, lambda at: f"candidates[{at}]")
    return Query(message.context[-len(turns) :], turns, message.candidates, polarity, strategy, ranker, sampling)


def rewrite_fields(message: pb.RewriteRequest, discriminator: Encoder) -> tuple[Polarity, Sampling]:
    if (polarity := _polarity(message.polarity)) is None:
        raise InvalidRequestError(f"polarity must be one of {', '.join(POLARITIES)}; got none")
    discriminator.inputs.checked([message.text], lambda _: "text")
    return polarity, validate_sampling(message.sampling, LIMITS)


def classify_tokens(message: pb.ClassifyRequest, discriminator: Encoder) -> list[Tokens]:
    _check_count("texts", message.texts, 1)
    return discriminator.inputs.checked(message.texts, lambda at: f"texts[{at}]")


def _polarity(value: int) -> Polarity | None:
    name = enum_name("polarity", pb.Polarity, value, POLARITIES)
    return Polarity[name.upper()] if name else None


def _check_count(field: str, texts: Sequence[str], least: int) -> None:
    if not least <= len(texts) <= MAX_BATCH:
        raise InvalidRequestError(f"{field} must have from {least} to {MAX_BATCH} items; got {len(texts)}")
