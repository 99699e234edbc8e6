"""`affectserve models`: list, publish, canary and rollback, through a running service."""

import contextlib
import dataclasses
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from affect.v1 import admin_service_pb2 as pb
from affect_server import cli
from affect_server.access import Access
from affect_server.calling import CallSettings, as_json, explaining_failures
from affect_server.client import AdminClient
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.repository import ENSEMBLE, MODELS, PARTS, Manifest, Repository
from affect_server.routing import Versions
from affect_server.staging import staged
from affect_server.versions import read_manifest


@dataclass(frozen=True, kw_only=True)
class AdminSettings(CallSettings):
    repository: Path = flag("the service's model repository, which has its admin secret", Path("model_repository"))


@dataclass(frozen=True, kw_only=True)
class RollbackSettings(AdminSettings):
    model: str | None = flag("the model (default: the one that changed last)", None, positional=True)


@dataclass(frozen=True, kw_only=True)
class PublishSettings(AdminSettings):
    model: str = flag(f"one of {', '.join(MODELS)}, or {ENSEMBLE} for its three parts", positional=True)
    dir: Path | None = flag(
        "a version folder to copy in, or another repository to take the newest from", None, positional=True
    )
    version: int | None = flag("without DIR: a version that the repository has (default: its newest)", None, low=1)
    force: bool = flag("skip the quality probe", False)
    gate: str | None = flag(
        "flags for `affectserve evaluate`; the version must not do worse than the serving one", None
    )


@dataclass(frozen=True, kw_only=True)
class CanarySettings(PublishSettings):
    share: float = flag("of new requests; at 0 it gets only those that pin it", 0.1, low=0, high=1)


def list_models(settings: AdminSettings) -> None:
    with _admin(settings) as admin:
        _print(admin.list_models(), settings)


def publish(settings: PublishSettings) -> None:
    if settings.model not in (ENSEMBLE, *MODELS):
        raise AffectError(f"MODEL must be one of {', '.join((ENSEMBLE, *MODELS))}; got {settings.model}")
    if settings.dir and settings.version:
        raise AffectError("give DIR or --version, not both")
    model = "ecc_layer" if settings.model == ENSEMBLE else settings.model  # the service finds its partners
    with _admin(settings) as admin:
        gate = _gate(settings) if settings.gate else None
        listed = [each for each in admin.list_models().versions if each.model == model]
        if gate and any(each.state == pb.VERSION_STATE_CANARY for each in listed):
            raise AffectError(f"--gate would end the canary of {model}; publish that or roll it back first")
        stored = [each.version for each in listed]
        if not stored:
            raise AffectError(f"the service at {settings.server} does not serve {model}")
        if settings.dir:
            versions = _copy_in(
                settings.dir, model, settings.model == ENSEMBLE, Repository(settings.repository), stored
            )
        else:
            versions = {model: settings.version or stored[-1]}
        if gate:
            admin.publish(versions, 0.0, settings.force)  # a canary that gets only the calls that pin it
            try:
                gate(versions)
            except BaseException:
                admin.roll_back(model)
                raise
        share = settings.share if isinstance(settings, CanarySettings) else None
        _print(admin.publish(versions, share, settings.force), settings)


def rollback(settings: RollbackSettings) -> None:
    with _admin(settings) as admin:
        _print(admin.roll_back(settings.model or ""), settings)


def _gate(settings: PublishSettings) -> Callable[[Versions], None]:
    """Parses the flags now, so that a wrong one changes nothing."""
    evaluate, flags = cli.parse(["evaluate", *shlex.split(settings.gate or "")])
    if not flags.uses("ecc_layer" if settings.model == ENSEMBLE else settings.model):
        raise AffectError(f"--gate needs --tests that use {settings.model}")
    same = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Access)}

    def gate(versions: Versions) -> None:
        pins = tuple(f"{model}={number}" for model, number in versions.items())
        sides = {"server": settings.server, "baseline_server": settings.server, "pin": pins}
        with contextlib.redirect_stdout(sys.stderr):
            evaluate(dataclasses.replace(flags, no_worse=True, **same, **sides))

    return gate


@contextlib.contextmanager
def _admin(settings: AdminSettings) -> Iterator[AdminClient]:
    token, _ = Repository(settings.repository).admin_secret(create=False)
    with AdminClient(settings.server, token, access=settings) as admin, explaining_failures(settings.server):
        yield admin


def _copy_in(source: Path, model: str, whole: bool, repository: Repository, stored: Sequence[int]) -> Versions:
    """Copy to the shelf, where no load can meet it before its trial."""
    if not set(stored) <= set(repository.stored(model)):
        raise AffectError(f"{repository.root} is not the service's repository; give --repository")
    other, folders = Repository(source), {model: source}
    if numbers := other.versions(model):
        folders = {model: other.folder(model, numbers[-1])}
    manifest = read_manifest(model, folders[model])
    if numbers and model in PARTS and isinstance(manifest, Manifest):
        for part in PARTS:
            fitting = [number for number, own in other.backbones(part).items() if own == manifest.backbone]
            if fitting and (whole or manifest.backbone not in repository.backbones(part).values()):
                folders.setdefault(part, other.find(part, max(fitting, key=lambda n: (n in other.versions(part), n))))
    with staged(repository, to_shelf=True) as staging:
        for name, folder in folders.items():
            shutil.copytree(folder, staging.add(name), dirs_exist_ok=True, copy_function=shutil.copyfile)
    return dict(staging.added)


def _print(
    response: pb.ListModelsResponse | pb.PublishModelResponse | pb.RollBackModelResponse, settings: AdminSettings
) -> None:
    if settings.json:
        print(as_json(response))
        return
    for each in response.versions:
        state = pb.VersionState.Name(each.state).removeprefix("VERSION_STATE_").lower()
        share = f"{100 * each.share:.3g}%" if state in ("serving", "canary") else ""
        print(f"{each.model:20}{each.version:>4}  {state:9}{share:>5}  {' '.join(each.detail.split())}")
