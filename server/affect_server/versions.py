"""What can be told of a version from its folder alone: whether it is fit to load, and which others it goes with."""

from pathlib import Path

from affect_server.errors import AffectError
from affect_server.repository import (
    BACKENDS,
    ENSEMBLE,
    PARTS,
    STATELESS,
    Manifest,
    Repository,
    StatelessManifest,
)
from affect_server.routing import NEW, Routing, Version, Versions
from affect_server.triton import read_config

PROGRAMS = (".py", ".so")  # Triton would run one of these in place of the model's backend


def read_manifest(model: str, folder: Path) -> Manifest | StatelessManifest:
    """Raises `AffectError` unless the folder is a version of this model, and holds data alone."""
    if (folder / "component.json").exists() or (folder / "ecc_layer.safetensors").exists():
        raise AffectError(f"{folder} is a checkpoint; make a version of it with `affectserve export --checkpoint`")
    manifest = (StatelessManifest if model in STATELESS else Manifest).load(folder)
    if manifest.model != model:
        raise AffectError(f"{folder} is a version of {manifest.model}, not of {model}")
    if program := next((path for path in folder.iterdir() if path.suffix in PROGRAMS), None):
        raise AffectError(f"{program} is a program, and a version may hold data only")
    return manifest


def resolve(repository: Repository, routing: Routing, given: Versions) -> tuple[str, Versions]:
    """The unit that these versions are for, and all of its versions."""
    manifests = {model: read_manifest(model, repository.find(model, number)) for model, number in given.items()}
    model, manifest = next(iter(manifests.items()))
    config = read_config(repository.config(model))
    if not config.version_policy.HasField("all"):
        raise AffectError(f"{repository.config(model)} must have version_policy {{ all {{}} }}")
    if isinstance(manifest, StatelessManifest):
        if BACKENDS.get(manifest.format) != config.backend:
            raise AffectError(f"it is in {manifest.format}, but {model}'s config has the backend {config.backend}")
        return (f"{model}.{manifest.architecture}" if model == "matcher" else model), given
    if model not in PARTS:
        return model, given
    versions = {part: _partner(repository, routing, part, given.get(part), manifest.backbone) for part in PARTS}
    if missing := [part for part, number in versions.items() if not number]:
        raise AffectError(
            f"{model} {given[model]} was trained for the backbone {manifest.backbone}, and no {' or '.join(missing)} "
            "here has that one; add the other parts, and all will switch together"
        )
    return ENSEMBLE, versions


def _partner(repository: Repository, routing: Routing, part: str, given: int | None, backbone: str) -> int:
    """Of the part's versions for this backbone: one that is new, else the serving one, else one that passed. Or 0."""
    serving = routing.routes[ENSEMBLE].serving[part] if ENSEMBLE in routing.routes else 0

    def rank(number: int) -> tuple[bool, bool, bool, int]:
        note = routing.note(Version(part, number))
        return note == NEW and number > serving, number == serving, not note, number

    fitting = [n for n, own in repository.backbones(part).items() if own == backbone and given in (None, n)]
    number = max(fitting, key=rank, default=0)
    if number:
        read_manifest(part, repository.find(part, number))
    return number
