"""What is scored: a running service, or one started on a copy of a repository, with any checkpoints on top."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from affect.v1 import affect_service_pb2 as pb
from affect_export.export import ExportSettings, export
from affect_loadtest.local import local_service
from affect_server.client import Client
from affect_server.errors import AffectError
from affect_server.repository import MODELS, Flow, Repository
from affect_server.routing import Routing, members
from affect_server.stateless import MAX_BATCH
from affect_training.evaluation.figures import Row


@dataclass(frozen=True)
class Subject:
    client: Client
    pins: Mapping[str, int]
    sampling: Mapping[str, Any]  # for `Generate`

    def generate(self, rows: Sequence[Row]) -> list[pb.GenerateResponse]:
        fields = "context", "emotion", "content", "require_content", "seed"
        return self._each(self.client.generate, rows, fields, 32, **self.sampling)

    def retrieve(self, rows: Sequence[Row], **options: Any) -> list[pb.RetrieveResponse]:
        fields = "context", "candidates", "polarity", "strategy", "seed"
        return self._each(self.client.retrieve, rows, fields, 8, **options)

    def rewrite(self, rows: Sequence[Row]) -> list[pb.RewriteResponse]:
        return self._each(self.client.rewrite, rows, ("text", "polarity", "seed"), 8)

    def polarities_of(self, texts: Sequence[str]) -> list[str]:
        rows = [{"texts": texts[at : at + MAX_BATCH]} for at in range(0, len(texts), MAX_BATCH)]
        results = (
            each for response in self._each(self.client.classify, rows, ["texts"], 1) for each in response.results
        )
        return [pb.Polarity.Name(each.polarity).removeprefix("POLARITY_").lower() for each in results]

    def _each(
        self, method: Callable[..., Any], rows: Sequence[Row], fields: Sequence[str], clients: int, **options: Any
    ) -> list[Any]:
        def call(row: Row) -> Any:
            return method(**{name: row[name] for name in fields if name in row}, **options, model_versions=self.pins)

        with ThreadPoolExecutor(clients) as pool:
            return list(tqdm(pool.map(call, rows), method.__name__, len(rows), mininterval=5, delay=5))


@contextlib.contextmanager
def serving(source: Path | None, checkpoints: Sequence[Path], flows: Sequence[Flow], screen: bool) -> Iterator[str]:
    """The address of a service of our own. It has the shipped weights of any model that is not given."""
    with tempfile.TemporaryDirectory(prefix="affectserve-evaluate-") as folder:
        repository = Repository(Path(folder))
        if source:
            _copy_serving(Repository(source), repository)
        for checkpoint in checkpoints:
            with contextlib.redirect_stdout(sys.stderr):
                export(ExportSettings(checkpoint=checkpoint, repository=repository.root))
        flags = "--flows", *flows, "--screen" if screen else "--no-screen"
        with local_service(repository.root, *flags) as service:
            routing = Routing.of(repository)
            if refused := [f"{version}: {note}" for version, note in routing.notes.items() if note]:
                raise AffectError(f"the service refused {refused[0]}")  # or an older version would be scored
            yield service.address


def _copy_serving(source: Repository, target: Repository) -> None:
    routes = Routing.of(source).routes.values()
    versions = [(model, number) for model in MODELS for number in source.versions(model)]
    if not versions:
        raise AffectError(f"{source.root} is no model repository with versions")
    canaries = {each for route in routes for each in set(members(route.canary or {})) - set(members(route.serving))}
    for version in (version for version in versions if version not in canaries):
        shutil.copytree(source.folder(*version), target.folder(*version))
        shutil.copyfile(source.config(version[0]), target.config(version[0]))
