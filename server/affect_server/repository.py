"""The Triton model repository on disk: version folders, their manifests, and our state beside them."""

import asyncio
import contextlib
import dataclasses
import fcntl
import os
import re
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

from affect_server.errors import AffectError
from affect_server.records import Record

PARTS = ("lm_a", "ecc_layer", "lm_b")
ENSEMBLE = "eccrg"
SCREENER = "screener"
RETRIEVING = ("discriminator", "retriever", "matcher")
STATELESS = (*RETRIEVING, SCREENER)
GENERATORS = ("neutral_generator", "affective_generator")
Flow = Literal["generate", "retrieve"]
FLOWS: dict[Flow, tuple[str, ...]] = {"generate": PARTS, "retrieve": (*RETRIEVING, *GENERATORS)}
MODELS = (*(model for models in FLOWS.values() for model in models), SCREENER)
Format = Literal["onnx", "torchscript"]
BACKENDS: dict[Format, str] = {"onnx": "onnxruntime", "torchscript": "pytorch"}


@dataclass(frozen=True)
class Manifest(Record):
    """What a decoder's version folder says about itself."""

    FILE = "manifest.json"
    KIND = "model version"
    FORMAT_VERSION = 1

    model: str
    base_model: str
    revision: str | None
    backbone: str  # parts work together only if this fingerprint is the same
    precision: str
    block_count: int
    head_count: int
    head_size: int
    max_positions: int
    # What the part does with the condition's tokens: runs them apart from the dialogue, before it, or not at all.
    condition: Literal["apart", "prefix", "none"]
    end_tokens: list[int] = dataclasses.field(default_factory=list)  # of a part that samples
    shortlist: list[int] = dataclasses.field(default_factory=list)  # the tokens its drafter can guess, if it has one
    emotions: dict[str, str] = dataclasses.field(default_factory=dict)
    fillers: list[str] = dataclasses.field(default_factory=list)  # words that a generator's rewrites may not add
    parity: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class StatelessManifest(Record):
    """What the version folder of a model without a cache says about itself."""

    FILE = Manifest.FILE
    KIND = Manifest.KIND
    FORMAT_VERSION = 1

    model: str
    base_model: str
    revision: str | None
    fingerprint: str  # equal for versions that give the same outputs
    format: Format
    precision: str
    architecture: str = ""  # of a matcher, or of a discriminator that is no BERT
    parity: dict[str, float] = dataclasses.field(default_factory=dict)
    language: str = ""  # of a screener, as a BCP 47 tag


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        # Outside the model folders, where any new file would restart every version of that model.
        self.state = self.root / ".affectserve"
        self.admin_token_path = self.state / "admin-token"

    def prepare(self, models: Collection[str] = MODELS) -> None:
        """Create the model folders and their configs. A config that exists is the operator's and is left alone."""
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            for model in (*models, ENSEMBLE):
                if not self.config(model).exists():
                    self.write_config(model, (resources.files("affect_models") / model / "config.pbtxt").read_text())
            (self.root / ENSEMBLE / "1").mkdir(exist_ok=True)  # Triton wants a version folder, even for an ensemble
        except OSError as error:
            raise AffectError(f"cannot use {self.root} as the model repository: {error}") from error

    def config(self, model: str) -> Path:
        return self.root / model / "config.pbtxt"

    def write_config(self, model: str, text: str) -> None:
        self.config(model).parent.mkdir(exist_ok=True)
        draft = self.state / f"config.{secrets.token_hex(8)}"
        draft.write_text(text)
        draft.replace(self.config(model))

    def folder(self, model: str, version: int) -> Path:
        return self.root / f"{model}/{version}"

    def shelf_folder(self, model: str, version: int) -> Path:
        """Where a version is kept while Triton is not to load it."""
        return self.state / f"shelf/{model}/{version}"

    def is_in_place(self, version: tuple[str, int]) -> bool:
        return self.folder(*version).is_dir()

    def find(self, model: str, version: int) -> Path:
        for folder in (self.folder(model, version), self.shelf_folder(model, version)):
            if folder.is_dir():
                return folder
        raise AffectError(f"{self.root} has no {model} {version}")

    def versions(self, model: str) -> list[int]:
        """Those in the model's folder."""
        return _numbers(self.root / model)

    def stored(self, model: str) -> list[int]:
        """Those on the shelf too."""
        # The model's folder is read twice, so that a version on the move is seen either way.
        return sorted({*self.versions(model), *_numbers(self.shelf_folder(model, 0).parent), *self.versions(model)})

    def missing(self, models: Iterable[str]) -> list[str]:
        return [model for model in models if not self.stored(model)]

    def place(self, model: str, version: int) -> None:
        self.find(model, version).rename(self.folder(model, version))

    def shelve(self, model: str, version: int) -> None:
        self.shelf_folder(model, version).parent.mkdir(parents=True, exist_ok=True)
        self.folder(model, version).rename(self.shelf_folder(model, version))

    def clear_shelf(self, model: str, version: int) -> bool:
        """Give a shelved version's number up to a newer folder, if there is one. Its files stay, under another name."""
        if taken := (old := self.shelf_folder(model, version)).exists():
            old.rename(old.with_name(f"{version}.replaced-{time.time_ns()}"))
        return taken

    def backbones(self, part: str) -> dict[int, str]:
        """Of each version that has a manifest."""
        found = {}
        for version in self.stored(part):
            with contextlib.suppress(AffectError):
                found[version] = Manifest.load(self.find(part, version)).backbone
        return found

    @contextlib.contextmanager
    def lock(self, name: str, shared: bool = False) -> Iterator[None]:
        """Hold a lock among all processes, or raise `BlockingIOError`. It ends with its process."""
        (path := self.state / "locks" / name.replace("/", ".")).parent.mkdir(exist_ok=True)
        with path.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
            yield

    @contextlib.asynccontextmanager
    async def locked(self, name: str, shared: bool = False) -> AsyncIterator[None]:
        """`lock`, waiting for it."""
        with contextlib.ExitStack() as stack:
            while True:
                with contextlib.suppress(BlockingIOError):
                    stack.enter_context(self.lock(name, shared))
                    break
                await asyncio.sleep(0.05)
            yield

    def admin_secret(self, create: bool = True) -> tuple[str, str]:
        """The secret for admin calls, and where it is kept. The default one is readable by its owner only."""
        secret, place = os.environ.get("AFFECTSERVE_ADMIN_TOKEN"), "AFFECTSERVE_ADMIN_TOKEN"
        if not secret:
            if not self.admin_token_path.exists():
                if not create:
                    raise AffectError(
                        f"{self.root} has no admin secret; give the service's --repository, or set {place}"
                    )
                with tempfile.NamedTemporaryFile("w", dir=self.state) as draft, contextlib.suppress(FileExistsError):
                    print(secrets.token_hex(24), end="", file=draft, flush=True)
                    self.admin_token_path.hardlink_to(draft.name)  # of two that start together, one wins
            secret, place = self.admin_token_path.read_text().strip(), str(self.admin_token_path)
        if not re.fullmatch(r"[!-~]+", secret):
            raise AffectError(f"the admin secret in {place} must be printable ASCII without spaces")
        return secret, place


def architecture_of(unit: str) -> str:
    """That of a matcher's unit, such as `matcher.smn`; empty for any other."""
    return unit.partition(".")[2]


def _numbers(folder: Path) -> list[int]:
    """Triton ignores a name with a leading zero."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        return sorted(int(each.name) for each in entries if re.fullmatch("[1-9][0-9]*", each.name) and each.is_dir())
    return []
