"""The Triton model repository on disk: version folders, their manifests, and our state beside them."""

import dataclasses
import os
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

from affect_server.errors import AffectError
from affect_server.records import Record

PARTS = ("lm_a", "ecc_layer", "lm_b")
ENSEMBLE = "eccrg"
STATELESS = ("discriminator", "retriever", "matcher")
GENERATORS = ("neutral_generator", "affective_generator")
Flow = Literal["generate", "retrieve"]
FLOWS: dict[Flow, tuple[str, ...]] = {"generate": PARTS, "retrieve": (*STATELESS, *GENERATORS)}
MODELS = tuple(model for models in FLOWS.values() for model in models)
Format = Literal["onnx", "torchscript"]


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
    architecture: str = ""  # of a matcher
    parity: dict[str, float] = dataclasses.field(default_factory=dict)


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
        draft = self.state / f"config.{os.getpid()}"
        draft.write_text(text)
        draft.replace(self.config(model))

    def folder(self, model: str, version: int) -> Path:
        return self.root / model / str(version)

    def versions(self, model: str) -> list[int]:
        return sorted(int(path.name) for path in (self.root / model).glob("*/") if path.name.isdecimal())

    def missing(self, models: Iterable[str]) -> list[str]:
        return [model for model in models if not self.versions(model)]

    def backbones(self, model: str) -> dict[int, str]:
        return {version: Manifest.load(self.folder(model, version)).backbone for version in self.versions(model)}

    def newest_set(self) -> dict[str, int]:
        """The newest ECC-layer that has an LM_A and an LM_B to go with it, and the newest of those."""
        backbones = {part: self.backbones(part) for part in PARTS}
        for backbone in reversed(backbones["ecc_layer"].values()):
            fitting = {part: [v for v, other in backbones[part].items() if other == backbone] for part in PARTS}
            if all(fitting.values()):
                return {part: versions[-1] for part, versions in fitting.items()}
        raise AffectError(
            f"{self.root} has no lm_a, ecc_layer and lm_b from one backbone (by version: {backbones}); "
            "run `affectserve export` to add a whole set"
        )

    def admin_token(self) -> str:
        """The secret for Triton's model control, made on first use and readable by its owner only."""
        if not self.admin_token_path.exists():
            draft = self.state / f"admin-token.{os.getpid()}"
            draft.touch(mode=0o600)
            draft.write_text(secrets.token_hex(24))
            draft.replace(self.admin_token_path)
        return self.admin_token_path.read_text().strip()
