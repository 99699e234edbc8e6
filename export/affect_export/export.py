"""Export a checkpoint, or the shipped weights, as new model versions.

affectserve export --checkpoint runs/eccrg --repository model_repository
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from affect_export.devices import Device, set_device, target_of
from affect_export.eccrg import stage_eccrg
from affect_export.generators import stage_generator
from affect_export.layers import Precision
from affect_export.parity import Target
from affect_export.stateless import check_format, set_backend, stage_stateless
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.rdr import indexing
from affect_server.rdr.bank import read_entries
from affect_server.repository import GENERATORS, MODELS, PARTS, STATELESS, Format, Repository
from affect_server.staging import Staging, staged
from affect_training.rdr.component import ComponentConfig

SHIPPED = Path(__file__).parent / "weights"
STARTER_BANK = Path(__file__).parent / "starter_bank.tsv"
DECODERS = (*PARTS, *GENERATORS)


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    checkpoint: Path | None = flag("checkpoint folder (default: the shipped weights)", None)
    repository: Path = flag("Triton model repository", Path("model_repository"))
    device: Device | None = flag("of the decoders (default: that in their configs, or cpu)", None)
    precision: Precision | None = flag("of the weights and the KV cache (default: int8, or fp16 on a GPU)", None)
    format: Format | None = flag("of the stateless models (default: that of their versions, or onnx)", None)
    models: tuple[str, ...] = flag(f"which to add, of {', '.join(MODELS)} (default: all that the checkpoint has)", ())
    only_missing: bool = flag("add only the models that have no version yet", False)
    parity_data: Path | None = flag("dialogues to calibrate int8 and to gate on (default: built-in English ones)", None)
    replies: Path | None = flag(
        "file for a retriever to index (default: its last version's, or the starter bank)", None
    )


@torch.no_grad()
def export(settings: ExportSettings) -> None:
    sources = {
        source: _models_in(source) for source in ([settings.checkpoint] if settings.checkpoint else SHIPPED.glob("*/"))
    }
    held = [model for model in MODELS if any(model in models for models in sources.values())]
    if absent := [model for model in settings.models if model not in held]:
        raise AffectError(f"--models must be among {', '.join(held)}; got {absent[0]}")
    repository = Repository(settings.repository)
    asked = settings.models or held
    if settings.only_missing:  # before the lock, so that a start need not wait for a long export or index
        repository.prepare()
        for model in (model for model in DECODERS if model in asked and settings.device):
            target_of(repository, model, settings.device, settings.precision)
        if not repository.missing(asked):
            return
    with staged(repository) as staging:
        wanted = repository.missing(asked) if settings.only_missing else asked
        formats = {model: check_format(repository, model, settings.format) for model in STATELESS if model in wanted}
        decoders = [model for model in DECODERS if model in wanted]
        targets = {model: target_of(repository, model, settings.device, settings.precision) for model in decoders}
        if settings.precision == "int8" and "torchscript" in formats.values():
            raise AffectError("TorchScript is exported in fp32 only; leave out --precision int8")
        if "retriever" in wanted and "discriminator" not in wanted and repository.missing(["discriminator"]):
            raise AffectError(f"{repository.root} has no discriminator to label the replies; export one first")
        # In the order of `MODELS`, so that a retriever's replies are labelled by the new discriminator.
        for source in sorted(sources, key=lambda source: (MODELS.index(sources[source][0]), source)):
            if models := [model for model in sources[source] if model in wanted]:
                parity = _stage(settings, source, models, (formats | targets)[models[0]], staging)
                print(f"{source.name} parity:", ", ".join(f"{name} {value:.4g}" for name, value in parity.items()))
        for model, kind in formats.items():
            set_backend(repository, model, kind)
        for model, target in targets.items():
            set_device(repository, model, target)
    for added in staging.added:
        print("wrote", repository.folder(*added))


def _models_in(source: Path) -> tuple[str, ...]:
    if not (source / ComponentConfig.FILE).exists():
        return PARTS
    if (model := ComponentConfig.load(source).model) not in (*STATELESS, *GENERATORS):
        raise AffectError(f"{source} holds a {model}, which this release does not know")
    return (model,)


def _stage(
    settings: ExportSettings, source: Path, models: list[str], kind: Format | Target, staging: Staging
) -> dict[str, float]:
    """Stage the checkpoint's wanted models, and return the parity gate's figures."""
    model = models[0]
    if isinstance(kind, Target):
        if model in PARTS:
            return stage_eccrg(source, models, staging, kind, settings.parity_data)
        return stage_generator(source, staging.add(model), kind, settings.parity_data)
    previous = staging.newest(model)[1] if staging.has(model) else None
    folder = staging.add(model)
    parity = stage_stateless(
        source, folder, kind, "fp32" if settings.precision == "fp32" else "int8", settings.parity_data
    )
    if model == "retriever":  # a new encoder takes over the replies that are being served
        source = settings.replies or previous or STARTER_BANK
        entries = read_entries(source) if source.is_dir() else list(indexing.read_replies(source)[0])
        indexing.fill(folder, entries, staging, [f"{source}, row {at}" for at in range(len(entries))])
    return parity
