"""Keeps in the model folders just the versions that are wanted, and Triton in step with them.

Triton loads every folder that it finds there, and one broken version fails the load of all others. So whatever is
neither routed nor still in use goes to the shelf.
"""

import contextlib
import time
from collections.abc import Collection

from affect_server.repository import Repository
from affect_server.routing import CUT_SHORT, Routing, Version
from affect_server.triton import Triton, parts_of

QUIET_S = 1  # a folder that changed since may still be being copied


def in_place(repository: Repository, models: Collection[str]) -> list[Version]:
    return [Version(model, number) for model in models for number in repository.versions(model)]


def arrivals(repository: Repository, routing: Routing, models: Collection[str]) -> list[Version]:
    """Versions that were put in a model folder for a trial. One may have been refused before, or reuse a number."""
    return [
        version
        for version in in_place(repository, models)
        if routing.note(version) not in ("", CUT_SHORT) or repository.shelf_folder(*version).exists()
    ]


def is_quiet(repository: Repository, version: Version) -> bool:
    folder = repository.folder(*version)
    return all(abs(time.time() - path.stat().st_ctime) > QUIET_S for path in (folder, *folder.iterdir()))


def unwanted(repository: Repository, routing: Routing, models: Collection[str]) -> list[Version]:
    kept = routing.live().union(arrivals(repository, routing, models))
    return [version for version in in_place(repository, models) if version not in kept]


def shelve_unused(repository: Repository, versions: Collection[Version]) -> None:
    """Those that no orchestrator has open. The caller holds the routing lock."""
    for version in filter(repository.is_in_place, versions):
        with contextlib.suppress(BlockingIOError), repository.lock(str(version)):
            repository.shelve(*version)


async def unload_shelved(
    repository: Repository, routing: Routing, triton: Triton, index: dict[Version, str], models: Collection[str]
) -> None:
    loaded = [version for version, state in index.items() if state == "READY"]
    for model, _ in loaded:
        if not all(map(repository.is_in_place, parts_of(model))):
            await triton.unload(model)
    for model in {each.model for each in loaded if each.model in models and not repository.is_in_place(each)}:
        if not arrivals(repository, routing, [model]):  # or this load would pass for a request to serve them
            await (triton.load(model) if repository.versions(model) else triton.unload(model))
