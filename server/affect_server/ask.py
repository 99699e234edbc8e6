"""`affectserve retrieve`, `affectserve rewrite` and `affectserve classify`."""

import sys
from dataclasses import dataclass

from affect.v1 import affect_service_pb2 as pb
from affect_server.calling import PinSettings, SamplingSettings, as_json, explaining_failures
from affect_server.client import Client, Polarity, Ranker, RetrieveOptions, RewriteOptions, Strategy
from affect_server.flags import flag


@dataclass(frozen=True, kw_only=True)
class RetrieveSettings(SamplingSettings):
    context: tuple[str, ...] = flag("the dialogue so far, one argument for each turn, oldest first", positional=True)
    polarity: Polarity | None = flag("the polarity that the reply should have (default: any)", None)
    strategy: Strategy | None = flag("what to do if the best reply lacks it (default: rewrite)", None)
    candidates: tuple[str, ...] = flag("replies to choose from, in place of the index", ())
    ranker: Ranker | None = flag("what ranks the candidates (default: the server's)", None)


@dataclass(frozen=True, kw_only=True)
class RewriteSettings(SamplingSettings):
    text: str = flag("the text to rewrite", positional=True)
    polarity: Polarity = flag("the polarity to give it")


@dataclass(frozen=True, kw_only=True)
class ClassifySettings(PinSettings):
    texts: tuple[str, ...] = flag("the texts, one argument for each", positional=True)


def retrieve(settings: RetrieveSettings) -> None:
    with Client(settings.server, access=settings) as client, explaining_failures(settings.server):
        _print(client.retrieve(settings.context, **settings.options(RetrieveOptions)), settings)


def rewrite(settings: RewriteSettings) -> None:
    with Client(settings.server, access=settings) as client, explaining_failures(settings.server):
        _print(client.rewrite(settings.text, settings.polarity, **settings.options(RewriteOptions)), settings)


def classify(settings: ClassifySettings) -> None:
    with Client(settings.server, access=settings) as client, explaining_failures(settings.server):
        response = client.classify(settings.texts, settings.model_versions)
    names = [pb.Polarity.Name(result.polarity).removeprefix("POLARITY_").lower() for result in response.results]
    lines = [f"{name} {getattr(result, name):.2f}" for name, result in zip(names, response.results, strict=True)]
    print(as_json(response) if settings.json else "\n".join(lines))


def _print(response: pb.RetrieveResponse | pb.RewriteResponse, settings: RetrieveSettings | RewriteSettings) -> None:
    print(as_json(response) if settings.json else response.text)
    if isinstance(response, pb.RetrieveResponse) and response.flagged:
        print("note: the screener flagged every candidate", file=sys.stderr)
    elif not response.satisfied:
        print(f"note: this is not {settings.polarity}", file=sys.stderr)
