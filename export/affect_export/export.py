"""Export a checkpoint as new versions of `lm_a`, `ecc_layer` and `lm_b`.

    affectserve export --checkpoint runs/eccrg --repository model_repository

Versions are built and checked beside the model folders, then renamed into place, so a failed or interrupted export
leaves nothing that Triton could load.
"""

import dataclasses
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock
from tqdm import tqdm

from affect_export import graphs
from affect_export.calibration import measure_spreads
from affect_export.layers import LayerBuilder, Precision
from affect_export.parity import check_parity
from affect_export.probes import calibration_examples, gate_examples
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.prompt import PromptEncoder
from affect_server.repository import PARTS, Manifest, Repository
from affect_training import checkpoint
from affect_training.eccrg import Eccrg

SHIPPED = Path(__file__).parent / "weights" / "eccrg"


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    checkpoint: Path | None = flag("checkpoint folder (default: the shipped weights)", None)
    repository: Path = flag("Triton model repository", Path("model_repository"))
    precision: Precision = flag("type of the weights and the KV cache", "int8")
    models: tuple[Literal["lm_a", "ecc_layer", "lm_b"], ...] = flag("the parts to add (default: all three)", ())
    only_missing: bool = flag("add only the parts that have no version yet", False)
    parity_data: Path | None = flag("dialogue file for the parity gate (default: built-in dialogues)", None)


@torch.no_grad()
def export(settings: ExportSettings) -> None:
    repository = Repository(settings.repository)
    repository.prepare()
    staging = repository.state / "staging"
    with FileLock(repository.state / "export.lock"):
        wanted = [
            part for part in settings.models or PARTS if not (settings.only_missing and repository.versions(part))
        ]
        if not wanted:
            return
        shutil.rmtree(staging, ignore_errors=True)  # left by an export that was killed
        try:
            source = settings.checkpoint or SHIPPED
            backbone = checkpoint.backbone_fingerprint(source)
            _check_partners(repository, wanted, backbone)
            parity = _stage(settings, source, backbone, staging)
            for part in dict.fromkeys(wanted):
                folder = repository.folder(part, max(repository.versions(part), default=0) + 1)
                _flush(staging / part)
                (staging / part).rename(folder)
                print(f"wrote {folder}")
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    print("parity:", ", ".join(f"{name} {value:.4g}" for name, value in parity.items()))


def _check_partners(repository: Repository, wanted: list[str], backbone: str) -> None:
    for part in PARTS:
        if part not in wanted and backbone not in repository.backbones(part).values():
            raise AffectError(
                f"{repository.root} has no {part} from this checkpoint's backbone; export all three parts"
            )


def _stage(settings: ExportSettings, source: Path, backbone: str, staging: Path) -> dict[str, float]:
    """Write all three parts, since the gate needs them all, and return its figures."""
    config = checkpoint.CheckpointConfig.load(source)
    with tqdm(
        total=len(PARTS) + 3, desc=f"loading {config.base_model}", bar_format="export {n}/{total} [{elapsed}] {desc}"
    ) as progress:

        def begin(stage: str) -> None:
            progress.update()
            progress.set_description_str(stage)

        model = checkpoint.load_eccrg(source)
        drafter = checkpoint.load_drafter(source, model.size)
        encoder = checkpoint.load_encoder(config)
        examples = gate_examples(encoder, model.gpt2.wpe.num_embeddings, settings.parity_data)
        begin("calibrating")
        spreads = measure_spreads(model, calibration_examples(encoder, model.gpt2.wpe.num_embeddings))
        manifests = _manifests(model, config, encoder, backbone, settings.precision)
        for part, build in zip(PARTS, (graphs.lm_a, graphs.ecc_layer, graphs.lm_b), strict=True):
            begin(f"writing {part}")
            (staging / part).mkdir(parents=True)
            graph = LayerBuilder(staging / part / "model.onnx", settings.precision, spreads)
            build(graph, model)
            graph.save()
            manifests[part].save(staging / part)
        if drafter:
            graph = LayerBuilder(staging / "lm_b" / "drafter.onnx", settings.precision, {})
            graphs.drafter(graph, model, drafter)
            graph.save()
            manifests["lm_b"] = dataclasses.replace(manifests["lm_b"], shortlist=drafter.shortlist.tolist())
        encoder.tokenizer.save(str(staging / "lm_a" / "tokenizer.json"))
        begin("checking parity")
        parity = check_parity(
            model, [staging / part for part in PARTS], settings.precision, examples, encoder.separator
        )
        for part in PARTS:
            dataclasses.replace(manifests[part], parity=parity).save(staging / part)
        begin("done")
    return parity


def _manifests(
    model: Eccrg, config: checkpoint.CheckpointConfig, encoder: PromptEncoder, backbone: str, precision: Precision
) -> dict[str, Manifest]:
    lm_a = Manifest(
        model="lm_a",
        base_model=config.base_model,
        revision=config.revision,
        backbone=backbone,
        precision=precision,
        block_count=len(model.lm_a),
        head_count=model.heads,
        head_size=model.size // model.heads,
        max_positions=model.gpt2.wpe.num_embeddings,
        condition="apart",
    )
    texts = encoder.tokenizer.decode_batch([[token] for token in range(encoder.tokenizer.get_vocab_size())])
    ends = [encoder.opening, *(token for token, text in enumerate(texts) if "\n" in text)]
    return {
        "lm_a": lm_a,
        "ecc_layer": dataclasses.replace(
            lm_a, model="ecc_layer", block_count=1, condition="prefix", emotions=config.emotions
        ),
        "lm_b": dataclasses.replace(lm_a, model="lm_b", block_count=len(model.lm_b), condition="none", end_tokens=ends),
    }


def _flush(folder: Path) -> None:
    """Put the files on disk before the rename, so that a power cut cannot leave a version with holes."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
