"""Builds the orchestrator's side of each unit, and holds it to the service's settings."""

from collections.abc import Sequence

from affect_server.errors import AffectError
from affect_server.generation import Generation
from affect_server.pinned import PinnedModel
from affect_server.rdr.encoders import Discriminator, Encoder, Matcher, Retriever
from affect_server.rdr.generator import Generator
from affect_server.repository import ENSEMBLE, GENERATORS, SCREENER, Repository
from affect_server.routing import Versions
from affect_server.service import ServiceSettings
from affect_server.triton import Triton

KINDS = {
    "discriminator": Discriminator,
    "retriever": Retriever,
    "matcher.smn": Matcher,
    "matcher.msn": Matcher,
} | dict.fromkeys(GENERATORS, Generator)


def build(
    repository: Repository, tritons: Sequence[Triton], settings: ServiceSettings, unit: str, versions: Versions
) -> PinnedModel:
    if unit == ENSEMBLE:
        return Generation(repository, tritons, versions, settings)
    if unit == SCREENER:
        screener = Encoder(repository, tritons, unit, versions)
        if _primary(language := screener.manifest.language) != _primary(settings.language):
            raise AffectError(
                f"the screener is for the language {language or 'none'}, and --language is {settings.language}; "
                "export one that is, or pass --no-screen"
            )
        return screener
    if unit not in KINDS:
        raise AffectError(f"this release knows no {unit}")
    return KINDS[unit](repository, tritons, unit, versions)


def _primary(tag: str) -> str:
    return tag.partition("-")[0].lower()
