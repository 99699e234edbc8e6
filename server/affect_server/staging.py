"""Adds versions to a repository. They are built beside the model folders and then renamed into place, so a run that
fails or is killed leaves nothing that Triton could load.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from affect_server.repository import Repository
from affect_server.routing import Routing


class Staging:
    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.root = repository.state / "staging"
        self.added: list[tuple[str, int]] = []

    def add(self, model: str) -> Path:
        """An empty folder that will be the model's next version."""
        used = [version.number for version in Routing.of(self.repository).noted() if version.model == model]
        version = max([dict(self.added).get(model, 0), *used, *self.repository.stored(model)]) + 1
        self.added.append((model, version))
        self._folder(model, version).mkdir(parents=True)
        return self._folder(model, version)

    def has(self, model: str) -> bool:
        return model in dict(self.added) or bool(self.repository.stored(model))

    def newest(self, model: str) -> tuple[int, Path]:
        """The model's newest version and its folder: staged, else in place, else on the shelf."""
        if version := dict(self.added).get(model):
            return version, self._folder(model, version)
        version = (self.repository.versions(model) or self.repository.stored(model))[-1]
        return version, self.repository.find(model, version)

    def commit(self, to_shelf: bool) -> None:
        for path in (path for added in self.added for path in self._folder(*added).iterdir()):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # before the rename, so that a power cut cannot leave a version with holes
        for added in self.added:
            target = self.repository.shelf_folder(*added) if to_shelf else self.repository.folder(*added)
            target.parent.mkdir(parents=True, exist_ok=True)
            self._folder(*added).rename(target)

    def _folder(self, model: str, version: int) -> Path:
        return self.root / model / str(version)


@contextlib.contextmanager
def staged(repository: Repository, to_shelf: bool = False) -> Iterator[Staging]:
    """Holds the repository's lock, and puts the added versions in place if the block ends without an error."""
    repository.prepare()
    staging = Staging(repository)
    with FileLock(repository.state / "export.lock"):
        shutil.rmtree(staging.root, ignore_errors=True)  # left by a run that was killed
        try:
            yield staging
            staging.commit(to_shelf)
        finally:
            shutil.rmtree(staging.root, ignore_errors=True)


def export_command(repository: Repository, models: list[str]) -> list[str]:
    """Exports the shipped weights of those models that have no version, in a process that may import torch."""
    return [
        sys.executable,
        "-m",
        "affect_server",
        "export",
        "--only-missing",
        f"--repository={repository.root}",
        "--models",
        *models,
    ]
