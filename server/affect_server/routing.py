"""Which versions take new requests. All orchestrators on a repository follow this one file.

A route is for one unit, which is what switches as a whole: ECCRG's three parts, the matcher of one architecture, or
any other model.
"""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from affect_server.records import Record
from affect_server.repository import Repository

Versions = dict[str, int]  # by Triton model name
NEW = "new"  # the note on a version that has yet to be tried; a version that passed has an empty one
CUT_SHORT = "its trial is under way, or was cut short"


class Version(NamedTuple):
    model: str
    number: int

    def __str__(self) -> str:
        return f"{self.model}/{self.number}"


@dataclass(frozen=True)
class Route:
    serving: Versions
    canary: Versions | None = None
    canary_share: float = 0.0
    earlier: list[Versions] = field(default_factory=list)  # what rollbacks return to, the last first
    changed_at: float = 0.0

    def live(self) -> list[Versions]:
        return [self.serving, self.canary] if self.canary else [self.serving]

    def published(self, versions: Versions) -> Route:
        earlier = [each for each in (*self.earlier, self.serving) if each != versions]
        return Route(versions, earlier=earlier, changed_at=time.time())

    def with_canary(self, versions: Versions, share: float) -> Route:
        return dataclasses.replace(self, canary=versions, canary_share=share, changed_at=time.time())

    def rolled_back(self) -> Route | None:
        """Without its canary or, if it has none, on the versions before."""
        if self.canary:
            return Route(self.serving, earlier=self.earlier, changed_at=time.time())
        return Route(self.earlier[-1], earlier=self.earlier[:-1], changed_at=time.time()) if self.earlier else None


@dataclass(frozen=True)
class Routing(Record):
    FILE = "routing.json"
    KIND = "routing state"
    FORMAT_VERSION = 1

    routes: dict[str, Route] = field(default_factory=dict)  # by unit
    notes: dict[str, str] = field(default_factory=dict)  # by `Version`: `NEW`, empty, or why it was refused

    def __post_init__(self) -> None:
        stored: dict[str, Any] = self.routes
        self.routes.update({unit: Route(**route) for unit, route in stored.items() if isinstance(route, dict)})

    @classmethod
    def of(cls, repository: Repository) -> Routing:
        return cls.load(repository.state) if (repository.state / cls.FILE).exists() else cls()

    def live(self) -> set[Version]:
        return {each for route in self.routes.values() for versions in route.live() for each in members(versions)}

    def noted(self) -> list[Version]:
        return [Version(model, int(number)) for model, number in (name.split("/") for name in self.notes)]

    def note(self, version: Version) -> str:
        return self.notes.get(str(version), NEW)


def members(versions: Versions) -> list[Version]:
    return [Version(*item) for item in versions.items()]


def label(versions: Versions) -> str:
    """For metrics and messages: 3, or 1.3.1 for ECCRG's parts."""
    return ".".join(map(str, versions.values()))
