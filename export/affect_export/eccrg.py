"""Exports ECCRG as `lm_a`, `ecc_layer` and `lm_b`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from affect_export import graphs
from affect_export.calibration import watching
from affect_export.layers import LayerBuilder, Precision
from affect_export.manifests import decoder_manifest, end_tokens
from affect_export.parity import Target, check_parity
from affect_export.probes import calibration_examples, gate_examples
from affect_server.errors import AffectError
from affect_server.prompt import PromptEncoder
from affect_server.repository import PARTS, Manifest, Repository
from affect_server.staging import Staging
from affect_training import checkpoint
from affect_training.eccrg import Eccrg
from affect_training.examples import Example, batch_of


def stage_eccrg(
    source: Path, wanted: list[str], staging: Staging, target: Target, parity_data: Path | None
) -> dict[str, float]:
    """Stage the wanted parts. The others are written too, since the gate needs them all."""
    backbone = checkpoint.backbone_fingerprint(source)
    _check_partners(staging.repository, wanted, backbone)
    folders = {part: staging.add(part) if part in wanted else staging.root / part for part in PARTS}
    return _write(source, backbone, folders, target, parity_data)


def _check_partners(repository: Repository, wanted: list[str], backbone: str) -> None:
    for part in PARTS:
        if part not in wanted and backbone not in repository.backbones(part).values():
            raise AffectError(
                f"{repository.root} has no {part} from this checkpoint's backbone; export all three parts"
            )


def _write(
    source: Path, backbone: str, folders: dict[str, Path], target: Target, parity_data: Path | None
) -> dict[str, float]:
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
        examples = gate_examples(encoder, model.gpt2.wpe.num_embeddings, parity_data)
        begin("calibrating")

        def logits(batch: Sequence[Example]) -> torch.Tensor:
            return model(batch_of(batch, torch.device("cpu")))

        samples = calibration_examples(encoder, model.gpt2.wpe.num_embeddings, parity_data)
        longest = max(samples, key=lambda example: len(example.prompt.context))  # alone, or all would be padded to it
        with watching(model, [model.ecc.qkv, *(block.attn.c_attn for block in (*model.lm_a, *model.lm_b))]) as spreads:
            logits([longest])
            logits([example for example in samples if example is not longest])
        manifests = _manifests(model, config, encoder, backbone, target.precision)
        for part, build in zip(PARTS, (graphs.lm_a, graphs.ecc_layer, graphs.lm_b), strict=True):
            begin(f"writing {part}")
            folders[part].mkdir(parents=True, exist_ok=True)
            graph = LayerBuilder(folders[part] / "model.onnx", target.precision, spreads)
            build(graph, model)
            graph.save()
            manifests[part].save(folders[part])
        if drafter:
            graph = LayerBuilder(folders["lm_b"] / "drafter.onnx", "int8", {})
            graphs.drafter(graph, model, drafter)
            graph.save()
            manifests["lm_b"] = dataclasses.replace(manifests["lm_b"], shortlist=drafter.shortlist.tolist())
        encoder.tokenizer.save(str(folders["lm_a"] / "tokenizer.json"))
        begin("checking parity")
        parity = check_parity(logits, list(folders.values()), target, examples, encoder.separator)
        for part in PARTS:
            dataclasses.replace(manifests[part], parity=parity).save(folders[part])
        begin("done")
    return parity


def _manifests(
    model: Eccrg, config: checkpoint.CheckpointConfig, encoder: PromptEncoder, backbone: str, precision: Precision
) -> dict[str, Manifest]:
    whole = decoder_manifest("", config, backbone, precision, model.gpt2)
    return {
        "lm_a": dataclasses.replace(whole, model="lm_a", block_count=len(model.lm_a), condition="apart"),
        "ecc_layer": dataclasses.replace(
            whole, model="ecc_layer", block_count=1, condition="prefix", emotions=config.emotions
        ),
        "lm_b": dataclasses.replace(whole, model="lm_b", block_count=len(model.lm_b), end_tokens=end_tokens(encoder)),
    }
