"""The checkpoint folder that training writes and export reads.

config.json                  `CheckpointConfig`; written last, so a folder that has it is whole
language_model.safetensors   stage 1: LoRA matrices in fp16, or every weight after full tuning
ecc_layer.safetensors        stage 2: matrices in int8 with a scale for each row, the rest in fp32
drafter.safetensors          stage 3, optional: stored in the same way
"""

import dataclasses
import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file, save_model
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel

from affect_server.errors import AffectError
from affect_server.prompt import PromptEncoder
from affect_server.records import Record
from affect_training.drafter import Drafter
from affect_training.eccrg import Eccrg

LANGUAGE_MODEL = "language_model.safetensors"
ECC_LAYER = "ecc_layer.safetensors"
DRAFTER = "drafter.safetensors"


@dataclass(frozen=True)
class CheckpointConfig(Record):
    FILE = "config.json"
    KIND = "checkpoint"
    FORMAT_VERSION = 1

    base_model: str
    revision: str | None
    lora_rank: int  # 0 after full tuning
    split: int = 0  # blocks in LM_A; 0 until stage 2 has run
    ecc_inner_size: int = 0
    shortlist_size: int = 0  # the drafter's; 0 until stage 3 has run
    emotions: dict[str, str] = dataclasses.field(default_factory=dict)
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # each stage's settings, for the record


def record_of(settings: Any) -> dict[str, Any]:
    """Settings as JSON values, with file names in place of paths."""
    record: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(settings), default=lambda path: path.name))
    del record["out"]
    return record


def load_base(name: str, revision: str | None) -> GPT2LMHeadModel:
    try:
        config = AutoConfig.from_pretrained(name, revision=revision)
        if config.model_type != "gpt2":
            raise AffectError(f"{name} is a {config.model_type} model; the base model must be a GPT-2")
        # The same function as gelu_new, in one kernel. Dropout only slows runs that see their data about once.
        config.update(
            {"activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        )
        return GPT2LMHeadModel.from_pretrained(
            name, revision=revision or "main", config=config, dtype=torch.float32, attn_implementation="eager"
        )
    except (OSError, ValueError) as error:
        raise AffectError(f"cannot load the base model {name}: {error}") from error


def pin(name: str, revision: str) -> tuple[str, str | None]:
    """A base model as a checkpoint records it: a folder's full path, or a hub name with the revision's commit."""
    if Path(name).is_dir():
        return str(Path(name).resolve()), None
    try:
        return name, Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except (OSError, ValueError) as error:
        raise AffectError(f"cannot load the base model {name}: {error}") from error


def load_tokenizer(name: str, revision: str | None) -> Tokenizer:
    return Tokenizer.from_str(AutoTokenizer.from_pretrained(name, revision=revision).backend_tokenizer.to_str())


def load_encoder(config: CheckpointConfig) -> PromptEncoder:
    return PromptEncoder(load_tokenizer(config.base_model, config.revision), config.emotions)


def with_adapter(model: GPT2LMHeadModel, rank: int) -> PeftModel:
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)
    adapted = get_peft_model(model, lora)
    assert isinstance(adapted, PeftModel)
    return adapted


def save_language_model(model: GPT2LMHeadModel | PeftModel, folder: Path) -> None:
    if isinstance(model, PeftModel):
        adapter = get_peft_model_state_dict(model, save_embedding_layers=False)
        save_file({name: value.half() for name, value in adapter.items()}, folder / LANGUAGE_MODEL)
    else:
        save_model(model, str(folder / LANGUAGE_MODEL))


def load_language_model(folder: Path) -> GPT2LMHeadModel:
    """The tuned model, frozen, with any adapter merged in."""
    config = CheckpointConfig.load(folder)
    weights = read_weights(folder / LANGUAGE_MODEL)
    model = load_base(config.base_model, config.revision)
    if config.lora_rank:
        adapted = with_adapter(model, config.lora_rank)
        expected = set(get_peft_model_state_dict(adapted, save_embedding_layers=False))
        if set(weights) != expected:
            raise AffectError(f"{folder / LANGUAGE_MODEL} is not an adapter for {config.base_model}")
        set_peft_model_state_dict(adapted, weights)
        model = adapted.merge_and_unload()
    else:
        tied = weights.get("lm_head.weight", weights.get("transformer.wte.weight"))
        model.load_state_dict(weights | {"lm_head.weight": tied, "transformer.wte.weight": tied})
    return model.requires_grad_(False).eval()


def copy_weights(source: Path, target: Path, *names: str) -> None:
    for name in names:
        shutil.copyfile(source / name, target / name)


def save_module(module: nn.Module, path: Path) -> None:
    weights: dict[str, Tensor] = {}
    for name, value in module.state_dict().items():
        if isinstance(module.get_submodule(name.rpartition(".")[0]), nn.Linear) and value.dim() == 2:
            scale = value.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            weights |= {name: (value / scale).round().to(torch.int8), f"{name}.scale": scale}
        else:
            weights[name] = value
    save_file(weights, path)


def load_eccrg(folder: Path) -> Eccrg:
    config = CheckpointConfig.load(folder)
    if not config.split:
        raise AffectError(f"{folder} has no ECC-layer yet; train one with `affectserve train ecc-layer`")
    model = Eccrg(load_language_model(folder), config.split, config.ecc_inner_size, len(config.emotions))
    _load_module(model.ecc, folder / ECC_LAYER)
    return model.requires_grad_(False).eval()


def load_drafter(folder: Path, size: int) -> Drafter | None:
    config = CheckpointConfig.load(folder)
    if not config.shortlist_size:
        return None
    drafter = Drafter(size, config.shortlist_size)
    _load_module(drafter, folder / DRAFTER)
    return drafter.requires_grad_(False).eval()


def backbone_fingerprint(folder: Path) -> str:
    """Equal for checkpoints whose LM_A and LM_B are the same, so that their parts can be served together."""
    config = CheckpointConfig.load(folder)
    with (folder / LANGUAGE_MODEL).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(f"{config.base_model}@{config.revision}/{config.split}".encode())
    return digest.hexdigest()[:16]


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise AffectError(f"cannot read {path}: {error}") from error


def _load_module(module: nn.Module, path: Path) -> None:
    stored = read_weights(path)
    weights = {
        name: value * stored.get(f"{name}.scale", 1) for name, value in stored.items() if not name.endswith(".scale")
    }
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise AffectError(f"{path} does not fit config.json: {error}") from error
