"""Exports the retriever, a classifier or a matcher, as ONNX or TorchScript, through its parity gate."""

import dataclasses
import hashlib
import itertools
import random
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from affect_export import encoder_graphs
from affect_export.calibration import watching
from affect_export.layers import LayerBuilder, Precision
from affect_export.parity import enforce
from affect_export.probes import calibration_dialogues, gate_dialogues
from affect_server.backend.stateless import StatelessModel
from affect_server.errors import AffectError
from affect_server.rdr.inputs import MAX_TEXT_TOKENS, SCREENED_TOKENS, InputEncoder, Tokens, matcher_rows, padded
from affect_server.repository import BACKENDS, SCREENER, Format, Repository, StatelessManifest
from affect_training.checkpoint import load_tokenizer
from affect_training.corpora import Dialogue
from affect_training.rdr import component

FP32_LIMITS = {"max_error": 1e-3}
INT8_LIMITS = {
    "discriminator": {"kl": 0.005, "batch_error": 0.0},
    "screener": {"probability_error": 0.1, "batch_error": 0.0},
    "retriever": {"cosine_distance": 0.005, "batch_error": 0.0},
}


def check_format(repository: Repository, model: str, wanted: Format | None) -> Format:
    """The format of the model's next version. Triton runs all versions of a model with one backend."""
    if not (versions := repository.versions(model)):
        return wanted or "onnx"
    current = StatelessManifest.load(repository.folder(model, versions[-1])).format
    if wanted not in (None, current):
        raise AffectError(
            f"{repository.root} has {model} as {current}, and Triton cannot serve {wanted} versions beside those; "
            f"export to another --repository, or move the version folders out of {model}/"
        )
    return current


def set_backend(repository: Repository, model: str, kind: Format) -> None:
    """Before a model's first version, name its format's backend in its config."""
    if not repository.versions(model):
        text = repository.config(model).read_text()
        repository.write_config(model, re.sub(r'(?m)^backend: *"\w+"', f'backend: "{BACKENDS[kind]}"', text))


def stage_stateless(
    source: Path, folder: Path, kind: Format, precision: Precision, parity_data: Path | None
) -> dict[str, float]:
    model, config = component.load(source)
    inputs = InputEncoder(load_tokenizer(config.base_model, config.revision))
    precision = "fp32" if (traced := kind == "torchscript" or config.architecture) else precision
    samples = _rows(config.model, inputs, calibration_dialogues(parity_data), model)
    if traced:
        _trace(model, torch.from_numpy(samples[:2]), folder, kind)
    else:
        with watching(model, [layer.attention.self.value for layer in model.base.encoder.layer]) as spreads:
            for row in samples:
                model.states(torch.from_numpy(row[row >= 0])[None])  # alone, so that no padding is measured
        graph = LayerBuilder(folder / "model.onnx", precision, spreads)
        encoder_graphs.encoder(graph, model)
        graph.save()
    inputs.tokenizer.save(str(folder / "tokenizer.json"))
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        digest.update(path.read_bytes())
    identity = config.model, config.base_model, config.revision, digest.hexdigest()[:16]
    manifest = StatelessManifest(*identity, kind, precision, config.architecture, language=config.language)
    manifest.save(folder)
    figures = _compare(model, StatelessModel(folder), _rows(config.model, inputs, gate_dialogues(parity_data), model))
    parity = enforce(figures, INT8_LIMITS[config.model] if precision == "int8" else FP32_LIMITS, precision)
    dataclasses.replace(manifest, parity=parity).save(folder)
    return parity


def _rows(model: str, inputs: InputEncoder, dialogues: Sequence[Dialogue], network: Any) -> NDArray[np.int32]:
    """Input of each kind that the model reads; for an encoder, one text of the greatest length too."""
    encoded = [[turn[:MAX_TEXT_TOKENS] for turn in inputs.encode(turns)] for turns in dialogues]
    if model == "matcher":
        return np.concatenate([matcher_rows(turns[:-1], [turns[-1], turns[0]]) for turns in encoded])
    turns = list(itertools.chain(*encoded))
    longest = SCREENED_TOKENS if model == SCREENER else MAX_TEXT_TOKENS
    rows = [inputs.text_row(turn[:longest]) for turn in (*turns, list(itertools.chain(*turns)))]
    rows += _alarming(network, inputs, random.Random(repr(dialogues))) if model == SCREENER else []
    return padded(rows + ([inputs.dialogue_row(turns) for turns in encoded] if model == "retriever" else []))


def _alarming(screener: Any, inputs: InputEncoder, rng: random.Random) -> list[Tokens]:
    """Random rows that it scores high. Calibrated on polite text alone, int8 would clip just what it flags."""
    rows = [inputs.text_row(rng.choices(range(inputs.tokenizer.get_vocab_size()), k=6)) for _ in range(1500)]
    return [rows[at] for at in screener(torch.from_numpy(padded(rows)))[:, 0].topk(24).indices]


def _trace(model: Any, sample: torch.Tensor, folder: Path, kind: Format) -> None:
    with warnings.catch_warnings(action="ignore"):  # they are about shapes that might be fixed, which the gate checks
        if kind == "torchscript":
            torch.jit.trace(model, sample).save(str(folder / "model.pt"))
        else:
            names = {"input_names": ["tokens"], "output_names": ["output"]}
            axes = {"tokens": {0: "rows"} | ({1: "width"} if sample.ndim == 2 else {}), "output": {0: "rows"}}
            torch.onnx.export(model, (sample,), folder / "model.onnx", dynamo=False, dynamic_axes=axes, **names)  # type: ignore[arg-type]


def _compare(model: Any, exported: StatelessModel, rows: NDArray[np.int32]) -> dict[str, float]:
    """The export against PyTorch, and its results in a batch against its results for each row alone."""
    each = [(row[row >= 0] if row.ndim == 1 else row)[None] for row in rows]
    expected = torch.cat([model(torch.from_numpy(row)) for row in each])
    actual = torch.from_numpy(exported.run(rows))
    alone = torch.from_numpy(np.concatenate([exported.run(row) for row in each]))
    gap = expected.log_softmax(1) - actual.log_softmax(1)
    return {
        "max_error": (expected - actual).abs().max().item(),
        "kl": (expected.softmax(1) * gap).sum(1).mean().item(),
        "probability_error": (expected.sigmoid() - actual.sigmoid()).abs().max().item(),
        "cosine_distance": 1 - torch.cosine_similarity(expected, actual).mean().item(),
        "batch_error": (actual - alone).abs().max().item(),
    }
